"""When each part of each request of a trace is next asked for."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvgrove_radix.simulation.trace import Request, Trace
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens, common_tokens


class Reuse(NamedTuple):
    """A later request that shares more than any before it does."""

    number: int  # its place in the trace
    symbols: int  # how many it shares


@dataclass(slots=True)
class _Branch:
    symbols: bytes
    number: int  # the first request from now on that asks for all of it
    children: dict[bytes, "_Branch"] = field(default_factory=dict)  # by their first symbol


def foresee(trace: Trace) -> dict[int, list[Reuse]]:
    """For each request by its place in the trace, its reuses in the order in which they come."""
    roots: dict[tuple[str, str] | None, _Branch] = {}
    reuses: dict[int, list[Reuse]] = {}
    for number in reversed(range(len(trace.events))):
        if isinstance(request := trace.events[number], Request):
            symbols = request.symbols()
            # The server's symbols differ from tenant to tenant, but for a published prefix.
            owner = None if trace.symbol_tokens == 1 else (request.tenant, request.salt)
            root = roots.setdefault(owner, _Branch(b"", number))
            reuses[number] = _reuses(root, symbols)
            _ask(root, symbols[: trace.prompt_symbols(request, symbols)], number)
    return reuses


def _reuses(branch: _Branch, symbols: Tokens) -> list[Reuse]:
    shared: dict[int, int] = {}
    start = 0
    while child := branch.children.get(symbols[start : start + 1].tobytes()):
        common = _common(child, symbols, start)
        shared[child.number] = start = start + common
        if common * TOKEN_BYTES < len(child.symbols):
            break
        branch = child
    return list(map(Reuse._make, shared.items()))


def _ask(branch: _Branch, prompt: Tokens, number: int) -> None:
    start = 0
    while first := prompt[start : start + 1].tobytes():
        if (child := branch.children.get(first)) is None:
            branch.children[first] = _Branch(prompt[start:].tobytes(), number)
            return
        common = _common(child, prompt, start)
        if rest := child.symbols[common * TOKEN_BYTES :]:
            child.children = {rest[:TOKEN_BYTES]: _Branch(rest, child.number, child.children)}
            child.symbols = child.symbols[: common * TOKEN_BYTES]
        child.number = number
        branch, start = child, start + common


def _common(branch: _Branch, symbols: Tokens, start: int) -> int:
    ahead = symbols[start : start + len(branch.symbols) // TOKEN_BYTES]
    return common_tokens(ahead.tobytes(), branch.symbols)
