import sqlite3
from contextlib import closing, contextmanager

import httpx
import openai
import pytest

from tests.api.calls import bearer, error_of, ok
from tests.api.responses.asking import ask, cached, respond, stream, text_of, user
from tests.scripted import say

TWO_TURNS = {"input": "My name is Ada." + say("Hello, Ada.", "Ada."), "max_output_tokens": 30}


def count(http, **fields):
    return ok(http.post("/v1/responses/input_tokens", json=fields))["input_tokens"]


def database(server):
    return closing(sqlite3.connect(server.log_path.parent / "data/kvgrove.db", timeout=120))


@contextmanager
def without_the_table(server):
    with database(server) as connection:
        connection.execute("ALTER TABLE responses RENAME TO mislaid")
        try:
            yield
        finally:
            connection.execute("ALTER TABLE mislaid RENAME TO responses")


def test_a_previous_response_carries_its_history_but_not_its_instructions(http):
    first = respond(http, instructions="Be brief.", **TWO_TURNS)
    history = [user(TWO_TURNS["input"]), *first["output"], user("Who am I?")]
    follow_up = {"previous_response_id": first["id"], "input": "Who am I?"}

    second = respond(http, instructions="Be brief.", **follow_up)
    assert (text_of(second), second["previous_response_id"]) == ("Ada.", first["id"])
    assert cached(second) >= first["usage"]["total_tokens"] - 1
    spelt_out = respond(http, instructions="Be brief.", input=history)
    assert cached(spelt_out) == second["usage"]["input_tokens"] - 1
    assert count(http, instructions="Be brief.", **follow_up) == second["usage"]["input_tokens"]
    assert count(http, **follow_up) == count(http, input=history) < second["usage"]["input_tokens"]


def test_a_response_can_be_read_once_its_last_event_has_come_and_until_it_is_deleted(http, sdk):
    response = stream(http, top_logprobs=1)[-1]["response"]
    path = f"/v1/responses/{response['id']}"
    assert ok(http.get(path)) == response
    assert sdk.responses.retrieve(response["id"]).output_text == text_of(response)
    assert error_of(http.get(path, params={"stream": True}), 400)["param"] == "stream"

    assert ok(http.delete(path)) == {"id": response["id"], "object": "response", "deleted": True}
    with pytest.raises(openai.NotFoundError):
        sdk.responses.retrieve(response["id"])
    error_of(http.delete(path), 404)
    error = error_of(ask(http, previous_response_id=response["id"]), 404)
    assert error["param"] == "previous_response_id"


def test_a_later_response_keeps_its_history_when_an_earlier_one_is_deleted(http, sdk):
    first = respond(http, **TWO_TURNS)
    second = respond(http, previous_response_id=first["id"], input="Who am I?")
    before = count(http, previous_response_id=second["id"], input="Sure?")
    sdk.responses.delete(first["id"])

    third = respond(http, previous_response_id=second["id"], input="Sure?")
    assert third["usage"]["input_tokens"] == before
    items = sdk.responses.input_items.list(third["id"], order="asc", limit=2)
    texts = [TWO_TURNS["input"], "Hello, Ada.", "Who am I?", "Ada.", "Sure?"]
    assert [item.content[0].text for item in items] == texts


def test_input_items_are_paged_newest_first_even_when_ids_repeat(http):
    response = respond(http, input=[{**user(word), "id": "same"} for word in "abc"])
    path = f"/v1/responses/{response['id']}/input_items"
    page = ok(http.get(path, params={"limit": 2}))
    rest = ok(http.get(path, params={"after": page["last_id"]}))
    assert [item["content"][0]["text"] for item in page["data"] + rest["data"]] == [*"cba"]
    assert (page["has_more"], rest["has_more"]) == (True, False)
    for name, value in [("limit", 0), ("limit", "many"), ("order", "up"), ("after", "absent")]:
        assert error_of(http.get(path, params={name: value}), 400)["param"] == name


def test_a_reference_stands_for_a_stored_output_item(http):
    (message,) = respond(http, **TWO_TURNS)["output"]
    reference = {"type": "item_reference", "id": message["id"]}
    expected = count(http, input=[user("Hi"), message])
    assert count(http, input=[user("Hi"), reference]) == expected
    assert count(http, input=[user("Hi"), {"id": message["id"]}]) == expected
    assert error_of(ask(http, input=[reference, reference]), 400)["param"] == "input[1].id"
    for absent in (message["id"] + "1", "msg_\0"):
        assert error_of(ask(http, input=[{"id": absent}]), 404)["param"] == "input[0].id"


def test_another_tenant_hears_what_it_would_of_a_response_that_never_was(http, server):
    response = respond(http)
    path = f"/v1/responses/{response['id']}"

    def attempts(client):
        replies = [client.get(path), client.get(f"{path}/input_items"), client.delete(path)]
        replies.append(ask(client, previous_response_id=response["id"]))
        replies.append(ask(client, input=[{"id": response["output"][0]["id"]}]))
        return [error_of(reply, 404) for reply in replies]

    with httpx.Client(
        base_url=server.url, headers=bearer(server.new_tenant()), timeout=120
    ) as other:
        while_stored = attempts(other)
        ok(http.delete(path))
        assert attempts(other) == while_stored


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        ({}, {"store": False}),
        ({"max_stored_responses": 0}, {}),
        ({"max_stored_response_bytes": 100}, {}),
    ],
)
def test_a_response_that_is_not_stored_says_so(http, server, config, fields):
    http.headers.update(bearer(server.new_tenant(**config)))
    for response in (respond(http, **fields), stream(http, **fields)[-1]["response"]):
        assert response["store"] is False
        error_of(http.get(f"/v1/responses/{response['id']}"), 404)


def test_a_history_counts_toward_the_limit_on_a_body(http):
    # The tiny model's template prints no reasoning, so the context does not bound it.
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a" * 2**23}]}
    items = [thought, {"role": "assistant", "content": "Hi"}, user("Hi")]
    first = respond(http, input=items)
    error = error_of(ask(http, previous_response_id=first["id"], input=items), 413)
    assert "stored items" in error["message"]


def test_a_database_failure_fails_only_requests_that_need_it(http, sdk, server):
    earlier = respond(http)
    with without_the_table(server):
        assert respond(http, store=False)["output"]
        for reply in (
            ask(http),
            ask(http, previous_response_id=earlier["id"], store=False),
            http.get(f"/v1/responses/{earlier['id']}"),
            http.delete(f"/v1/responses/{earlier['id']}"),
        ):
            error = error_of(reply, 503)
            assert error["code"] == "database_unavailable"
            assert "kvgrove.db" not in error["message"]
        *_, error, failed = stream(http)
        assert (error["type"], error["code"]) == ("error", "database_unavailable")
        assert failed["type"] == "response.failed"
        assert text_of(failed["response"]) == text_of(earlier)
        with pytest.raises(openai.APIError, match="`store: false`"):
            list(sdk.responses.create(model="tiny", input="Hi", max_output_tokens=1, stream=True))
    assert ok(http.get(f"/v1/responses/{earlier['id']}")) == earlier
