"""Writes a response, whole or as events."""

import time
from typing import Any

import msgspec

from kvgrove.api.fields.json_formats import ResponseFormat
from kvgrove.api.http.errors import error_body
from kvgrove.api.openai.responses import ids
from kvgrove.api.openai.responses.body import Draft, ResponseBody
from kvgrove.api.openai.responses.output import Events, OutputBuilder
from kvgrove.api.openai.responses.shapes import (
    IncompleteDetails,
    OutputTokensDetails,
    ReasoningOptions,
    ResponseError,
    ResponseObject,
    ResponseUsage,
    TextOptions,
)
from kvgrove.api.openapi.reply_shapes import PromptTokensDetails
from kvgrove.gateway.deltas import Delta
from kvgrove.gateway.insight.records import Usage
from kvgrove.gateway.refusal import Refusal
from kvgrove.protocol import SamplingDefaults


class ResponseReply:
    """A `exchange.Reply`."""

    def __init__(
        self, draft: Draft, request_id: str, defaults: SamplingDefaults, *, store: bool
    ) -> None:
        body, response_id = draft.body, ids.response_id(request_id)
        self.streamed = body.stream
        self._prewarms = body.prewarms
        self._cut_short = False
        self._events = Events(wanted=body.stream)
        self._shows_reasoning = body.shows_reasoning and not body.omits_thinking
        summary = body.reasoning.summary or body.reasoning.generate_summary
        summarised = summary not in (None, "none")
        self._output = OutputBuilder(response_id, self._events, reasoning_as_summary=summarised)
        self.response = ResponseObject(
            id=response_id,
            created_at=int(time.time()),
            model=body.model,
            output=self._output.items,
            store=store,
            previous_response_id=body.previous_response_id,
            instructions=body.instructions,
            tools=draft.tools,
            tool_choice=_echoed_choice(body),
            parallel_tool_calls=body.parallel_tool_calls,
            text=_echoed_text(body),
            reasoning=ReasoningOptions(body.reasoning.effort, summary),
            max_output_tokens=body.output_limit()[1],
            max_tool_calls=body.max_tool_calls,
            temperature=defaults.temperature if body.temperature is None else body.temperature,
            top_p=defaults.top_p if body.top_p is None else body.top_p,
            top_logprobs=body.top_logprobs,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            metadata=body.metadata,
            prompt_cache_key=body.prompt_cache_key,
            safety_identifier=body.safety_identifier or None,
        )
        self._events.add("response.created", response=self.response)
        self._events.add("response.in_progress", response=self.response)

    def finish(self, choices: list[Delta], usage: Usage) -> ResponseObject:
        """Complete the response, unless that is done. It may be called in a thread."""
        response = self.response
        if response.status != "in_progress":
            return response
        self._take([part for choice in choices for part in choice.parts or (choice,)])
        if self._cut_short and not self._prewarms:
            response.status, response.incomplete_details = "incomplete", IncompleteDetails()
        else:
            response.status, response.completed_at = "completed", int(time.time())
        if not self._prewarms:
            self._output.end(response.status)
        response.usage = ResponseUsage(
            usage.prompt_tokens,
            PromptTokensDetails(usage.cached_tokens, usage.cache_write_tokens),
            usage.output_tokens,
            OutputTokensDetails(usage.reasoning_tokens),
            usage.prompt_tokens + usage.output_tokens,
        )
        return response

    def whole(self, choices: list[Delta], usage: Usage) -> bytes:
        return msgspec.json.encode(self.finish(choices, usage))

    def events(self, deltas: list[Delta]) -> bytes:
        self._take(deltas)
        return self._events.take()

    def closing(self, usage: Usage) -> bytes:
        response = self.finish([], usage)
        self._events.add(f"response.{response.status}", response=response)
        return self._events.take()

    def failure(self, refusal: Refusal) -> bytes:
        self._output.close("incomplete")
        # OpenAI documents the fields beside `type`, but its SDK raises only on `error`.
        error = msgspec.json.decode(error_body(refusal))["error"]
        flat = {name: error[name] for name in ("code", "message", "param")}
        self._events.add("error", **flat, error=error)
        response = self.response
        response.status, response.store = "failed", False
        response.completed_at = response.incomplete_details = None
        response.error = ResponseError("server_error", refusal.message)  # clients know few codes
        self._events.add("response.failed", response=response)
        return self._events.take()

    def _take(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if not self._shows_reasoning:
                delta.reasoning = ""
            self._output.add(delta)
            self._cut_short = delta.finish_reason == "length"


def _echoed_text(body: ResponseBody) -> TextOptions:
    """The format in OpenAI's shape, wherever the client put its schema."""
    given = body.text.format or ResponseFormat()
    _, json_format = body.reply_format()
    if json_format is None:
        echoed = ResponseFormat("text")
    elif json_format.schema is None:
        echoed = ResponseFormat("json_object")
    else:
        name = given.name or "response"
        echoed = ResponseFormat(
            "json_schema", name, given.description, json_format.schema, given.strict
        )
    return TextOptions(echoed, body.verbosity or body.text.verbosity)


def _echoed_choice(body: ResponseBody) -> str | dict[str, Any]:
    choice = body.tool_choice
    if isinstance(choice, str):
        return choice
    if choice.type == "allowed_tools":
        return {"type": choice.type, "mode": choice.mode, "tools": choice.tools}
    return {"type": choice.type, "name": choice.name}
