"""OpenAI's Responses."""

from kvgrove.api.openai.responses import routes
from kvgrove.api.openai.responses.body import InputTokensBody, ResponseBody
from kvgrove.api.openai.responses.shapes import (
    DeletedResponse,
    InputItems,
    InputTokens,
    ResponseObject,
)
from kvgrove.api.openapi.feature import Feature
from kvgrove.api.openapi.operation import Operation, inference

FEATURE = Feature(
    for_tenants={
        routes.create_response: inference(
            "Create a response", ResponseBody, ResponseObject, input="Hello", max_output_tokens=32
        ),
        routes.count_response_tokens: Operation(
            "Count a response's input tokens",
            InputTokensBody,
            {"input": "Hello"},
            reply=InputTokens,
        ),
        routes.retrieve_response: Operation("Read a stored response", reply=ResponseObject),
        routes.list_response_input_items: Operation(
            "List a stored response's input, with its history",
            query=routes.InputItemsQuery,
            reply=InputItems,
        ),
        routes.delete_response: Operation("Delete a stored response", reply=DeletedResponse),
    },
)
