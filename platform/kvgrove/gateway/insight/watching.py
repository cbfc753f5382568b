"""How the parts that learn from traffic see it. None of them may keep a request's text."""

from collections.abc import Sequence
from typing import Protocol

from kvgrove.gateway.insight.records import RequestRecord
from kvgrove.gateway.preparation.prepare import PreparedRequest
from kvgrove.protocol import Finish
from kvgrove_radix.tree.tokens import Tokens
from kvgrove_tenants.directory.callers import Caller


class Watch(Protocol):
    """Follows one request on the event loop. One that is refused hears nothing."""

    def admitted(self, record: RequestRecord) -> None:
        """Its sequences are about to be submitted."""

    def settled(self, finishes: Sequence[Finish], outputs: Sequence[Tokens]) -> None:
        """By choice. The record is complete, and the client has yet to hear of the end."""


class Watcher(Protocol):
    def watch(self, caller: Caller, prepared: PreparedRequest) -> Watch:
        """Called in a thread, for the work that grows with the prompt. It changes nothing."""

    def purged(self, tenant_id: str | None, session_id: str = "") -> None:
        """The cache of a session, of a tenant or of all is being emptied."""

    def forget(self, tenant_id: str) -> None:
        """The tenant was deleted."""
