"""Small traces, written by hand."""

from kvgrove.simulation import replay as replaying
from kvgrove.simulation.traces.server import Server
from kvgrove.simulation.traces.trace import Request, Trace
from kvgrove_radix.tree.tokens import as_tokens

BLOCK = 512


def request(prompt, output=(), tenant="a", at=0.0, **facts):
    blocks = (as_tokens([*prompt, *output]).tobytes(),)
    return Request(at_seconds=at, tenant=tenant, prompt_tokens=len(prompt), blocks=blocks, **facts)


def token_trace(*events, page_tokens=4, **more):
    return Trace(list(events), page_tokens, **more)


def block_trace(*prompts):
    events = [
        Request(tenant="a", prompt_tokens=BLOCK * len(ids), blocks=(as_tokens(ids).tobytes(),))
        for ids in prompts
    ]
    return Trace(events, BLOCK, BLOCK, server=Server(enable_chunked_prefill=False))


def replay(trace, capacity_tokens, rules):
    return replaying.replay(replaying.Traffic.of(trace), capacity_tokens, rules)


def span(start, count):
    return list(range(start, start + count))


def neighbours(rounds=6):
    """A quiet tenant repeats 32 tokens. In between, a busy one sends 256 that it never repeats."""
    events = []
    for turn in range(rounds):
        events.append(request([*span(0, 32), 100 + turn], tenant="quiet"))
        events += [request(span(1000 * (8 * turn + i + 1), 32), tenant="busy") for i in range(8)]
    return events
