"""Steps that give several tokens, as a client sees them."""

import pytest

from tests.api.calls import bearer, chat, events, ok
from tests.api.test_metrics import growth
from tests.api.test_tools import tool, written
from tests.scraping import forward_tokens, scrape
from tests.scripted import say

ARGUMENTS = '{"ids": ["order-4417-abc", "order-9021-xyz", "parcel-7-qrs"], "note": "Zürich 你好"}'
CALL = written("ship", ARGUMENTS)
MESSAGES = [{"role": "user", "content": f"Send {ARGUMENTS} and more.{say(CALL)}"}]
ASK = {"tools": [tool("ship", {"type": "object"})], "max_tokens": 300}


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_copied_call_streams_whole_and_rejected_tokens_are_overhead(http, admin, tool_choice):
    before = scrape(admin)
    reply = chat(http, messages=MESSAGES, **ASK, tool_choice=tool_choice, stream=True)
    choices = [chunk["choices"][0] for chunk in events(reply.text)]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", ())]
    assert "".join(call["function"]["arguments"] for call in calls) == ARGUMENTS
    assert choices[-1]["finish_reason"] == "tool_calls"

    grown, usage = growth(before, scrape(admin)), ok(http.get("/v1/usage"))["total"]
    drafted, accepted = (grown[f"spec_decode_num_{n}_tokens_total",] for n in ("draft", "accepted"))
    assert 0 < accepted < drafted
    assert usage["overhead_tokens"] == drafted - accepted
    assert usage["quota_tokens"] == usage["prompt_tokens"] + usage["output_tokens"]
    assert forward_tokens(usage) == grown["forward_tokens_total",]


def test_a_budget_that_ends_in_mid_draft_cuts_the_reply_at_its_token(server, http):
    messages = [{"role": "user", "content": ARGUMENTS + say(ARGUMENTS)}]
    whole = ok(chat(http, messages=messages, max_tokens=40))
    key = server.new_tenant(monthly_token_budget=whole["usage"]["total_tokens"])
    http.headers.update(bearer(key))
    cut = ok(chat(http, messages=messages, max_tokens=300))
    assert (cut["choices"], cut["usage"]) == (whole["choices"], whole["usage"])
