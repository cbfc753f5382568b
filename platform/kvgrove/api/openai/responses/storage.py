"""A request's dealings with its tenant's stored responses."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from kvgrove.api.openai.responses import ids
from kvgrove.api.openai.responses.body import Draft
from kvgrove.api.openai.responses.items import Item, Reference, identify
from kvgrove.api.openai.responses.reply import ResponseReply
from kvgrove.gateway.admission.threads import ThreadPools
from kvgrove.gateway.deltas import Delta
from kvgrove.gateway.insight.records import Usage
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.validation import check_count
from kvgrove.gateway.refusal import Cause, Refusal, invalid, shown
from kvgrove.gateway.tracker import CallerContext
from kvgrove.system.logs import request_fields
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.stored.responses.parts import PartName, SealedPart, seal_part
from kvgrove_tenants.stored.responses.store import ResponseStore

logger = logging.getLogger(__name__)

_PREVIOUS = "previous_response_id"
_TOKEN_BYTES = 16  # about what a token, or one of its alternatives, adds to a stored response
_UNREADABLE = "The stored response could not be read"


@dataclass(frozen=True, slots=True)
class History:
    """What a request names, still sealed."""

    previous: list[SealedPart]  # the input, then the output
    outputs: dict[str, SealedPart]  # by response id


class Storage:
    """One request's reads and writes. Call the methods that are not awaited in `Exchange.run`."""

    def __init__(
        self, context: CallerContext, store: ResponseStore, threads: ThreadPools, limits: Limits
    ) -> None:
        self._context = context
        self._caller = context.on_arrival
        self._store = store
        self._threads = threads
        self._limits = limits
        self._sealed_input: SealedPart | None = None

    async def load(self, response_id: str, name: PartName) -> SealedPart:
        found = await self._find(name, [response_id], self._hold)
        if response_id not in found:
            raise _no_such_response(response_id)
        return found[response_id]

    async def load_history(self, draft: Draft) -> History:
        previous_id, referred_ids = draft.body.previous_response_id, draft.referred_response_ids
        if not previous_id:
            return History([], await self._find("output", referred_ids, self._make_room))
        inputs = await self._find("input", [previous_id], self._make_room)
        outputs = await self._find("output", {previous_id, *referred_ids}, self._make_room)
        if previous_id not in inputs or previous_id not in outputs:
            raise _no_such_response(previous_id, _PREVIOUS)
        return History([inputs[previous_id], outputs[previous_id]], outputs)

    def open(self, part: SealedPart) -> bytes:
        with _explaining(_UNREADABLE, self._context.request_id):
            return part.open(self._caller)

    def open_items(self, part: SealedPart) -> list[Item]:
        return msgspec.json.decode(self.open(part), type=list[Item])

    def all_items(self, draft: Draft, history: History) -> list[tuple[str, Item]]:
        """The whole conversation, each item with the client's name for its place."""
        earlier = (item for part in history.previous for item in self.open_items(part))
        items = [(f"{_PREVIOUS}[{index}]", item) for index, item in enumerate(earlier)]
        # Each is handed out once, or a small body could spell a conversation of any size.
        unused = {
            item.id: item
            for response_id in draft.referred_response_ids & history.outputs.keys()
            for item in self.open_items(history.outputs[response_id])
        }
        used: set[str] = set()
        for path, item in draft.items:
            if not isinstance(item, Reference):
                items.append((path, item))
            elif item.id in used:
                raise invalid(f"{path}.id", f"refers to {shown(item.id)} a second time")
            elif item.id in unused:
                items.append((path, unused.pop(item.id)))
                used.add(item.id)
            else:
                problem = f"No stored response has the output item {shown(item.id)}"
                raise Refusal(Cause.NOT_FOUND, f"{problem}. Send the item itself.", f"{path}.id")
        check_count("input", items, self._limits.messages, "items with its history")
        return items

    def seal_input(self, response_id: str, items: list[Item]) -> None:
        identify(items)
        encoded = msgspec.json.encode(items)
        self._sealed_input = seal_part(self._caller, response_id, "input", encoded)

    async def keep(self, reply: ResponseReply, choices: list[Delta], usage: Usage) -> None:
        """Store the response, after `seal_input`. Without room for it, it says `store: false`."""

        def seal() -> list[SealedPart]:
            assert self._sealed_input is not None
            response, encode = reply.finish(choices, usage), msgspec.json.encode
            output = msgspec.json.decode(encode(response.output), type=list[Item])  # no logprobs
            return [
                self._sealed_input,
                seal_part(self._caller, response.id, "output", encode(output)),
                seal_part(self._caller, response.id, "reply", encode(response)),
            ]

        tokens = usage.output_tokens * (1 + reply.response.top_logprobs)
        # A response repeats its request's instructions and tools.
        pool = self._threads.for_body(self._context.body_bytes + tokens * _TOKEN_BYTES)
        parts = await pool.run(self._caller.tenant_id, seal)
        caller = self._context.ref.current() or self._caller
        problem = "The response could not be stored, which `store: false` avoids"
        with _explaining(problem, self._context.request_id):
            reply.response.store = await self._store.add(caller, parts)

    async def _find(
        self, name: PartName, response_ids: Collection[str], make_room: Callable[[int], None]
    ) -> dict[str, SealedPart]:
        if not (possible := list(filter(ids.is_response_id, response_ids))):
            return {}
        made_by = _only_made_by(self._context.ref.current() or self._caller)
        async with self._context.interruptible():
            with _explaining(_UNREADABLE, self._context.request_id):
                return await self._store.find(
                    self._caller.tenant_id, name, possible, make_room, made_by=made_by
                )

    def _hold(self, size_bytes: int) -> None:
        """Count what is loaded against the upload budget, as if it had come in the body."""
        self._context.hold_body(self._context.body_bytes + size_bytes)

    def _make_room(self, size_bytes: int) -> None:
        total_bytes = self._context.body_bytes + size_bytes
        limit = self._limits.body_bytes
        if total_bytes > limit:
            raise Refusal(
                Cause.BODY_TOO_LARGE,
                f"The request and the stored items that it names have at least {total_bytes} "
                f"bytes; the limit is {limit}. Send a shorter history in `input`.",
            )
        self._hold(size_bytes)


async def delete_stored(
    store: ResponseStore, caller: Caller, response_id: str, request_id: str
) -> None:
    if ids.is_response_id(response_id):
        with _explaining("The response could not be deleted", request_id):
            if await store.delete(caller.tenant_id, response_id, made_by=_only_made_by(caller)):
                return
    raise _no_such_response(response_id)


def _only_made_by(caller: Caller) -> str | None:
    """The key whose responses the caller may reach, or None for all of its tenant's."""
    return None if "cache" in caller.scopes else caller.key_id


@contextmanager
def _explaining(problem: str, request_id: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        # The message has the database's path, which is the operator's business.
        logger.error("A request failed. %s", error, extra=request_fields(request_id))
        cause = "The database failed, and the server's log has the cause."
        raise Refusal(Cause.STORE_FAILED, f"{problem}. {cause}") from error


def _no_such_response(response_id: str, param: str | None = None) -> Refusal:
    return Refusal(
        Cause.NOT_FOUND,
        f"There is no response {shown(response_id)}. It was never stored, has expired, was "
        "deleted, or made room for newer ones. A key without the scope `cache` finds only "
        "the responses that it made.",
        param,
    )
