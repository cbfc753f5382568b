"""`submit`, called as a dialect calls it, but with no HTTP."""

import time

import pytest

from kvgrove.gateway.authentication import CallerRef
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.request import InferenceRequest, SamplingOptions
from tests.cluster.in_process import A, sited

REQUEST = InferenceRequest(
    model="tiny", prompts=[A], options=SamplingOptions(max_tokens=3, ignore_eos=True)
)


def opened(s, tenant, request_id):
    ref = CallerRef(s.authenticator.directory, tenant["api_key"])
    return s.gateway.open(ref, request_id, time.monotonic())


@sited(replicas=1)
async def test_a_submitted_request_is_streamed_billed_and_recorded(s):
    acme = await s.tenant("acme")
    async with opened(s, acme, "first") as caller:
        stream = await s.gateway.submit(caller, REQUEST)
        assert caller.stage == "queued"
        (choice,) = await stream.whole_choices()

    assert (choice.finish_reason, stream.usage().output_tokens) == ("length", 3)
    (row,) = await s.billed("acme")
    assert (row["request_id"], row["prompt_tokens"], row["output_tokens"]) == ("first", len(A), 3)
    assert (await s.get("/v1/requests/first", acme))["status"] == "completed"
    assert not s.gateway.tracker.callers


@sited(replicas=1)
async def test_a_refusal_takes_a_request_only_after_costly_work(s):
    acme = await s.tenant("acme", requests_per_minute=1)

    async def refusal(*, is_costly):
        with pytest.raises(Refusal) as refused:  # noqa: PT012
            async with opened(s, acme, "wrong") as caller:
                if is_costly:
                    await s.gateway.begin_costly_work(caller)
                await s.gateway.submit(caller, InferenceRequest(model="other", prompts=[A]))
        return refused.value.cause

    assert await refusal(is_costly=False) is Cause.UNKNOWN_MODEL
    assert await refusal(is_costly=True) is Cause.UNKNOWN_MODEL
    assert await refusal(is_costly=True) is Cause.RATE_LIMITED
