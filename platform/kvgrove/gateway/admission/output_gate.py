"""Holds a request's outputs back while the gateway leases more of its budget."""

import asyncio
from collections import deque
from collections.abc import Callable

from kvgrove.gateway.account import Account
from kvgrove.protocol import Output


class OutputGate:
    """Passes outputs on in order, each once the account can say whether a budget pays for it."""

    def __init__(self, account: Account, receive: Callable[[int, Output], None]) -> None:
        self._account = account
        self._receive = receive
        self._held: deque[tuple[int, Output]] = deque()
        self._waiter: asyncio.Task[None] | None = None

    def put(self, index: int, output: Output) -> None:
        if self._waiter is None and self._account.shortfall(index, output) is None:
            self._receive(index, output)
            return
        self._held.append((index, output))
        if self._waiter is None:
            self._waiter = asyncio.create_task(self._release())

    def discard(self, index: int) -> None:
        """Drop the outputs of a choice that starts again."""
        self._held = deque(held for held in self._held if held[0] != index)

    async def _release(self) -> None:
        leased_for = None
        while self._held:
            index, output = self._held[0]
            shortfall = self._account.shortfall(index, output)
            if shortfall is None or output is leased_for:
                self._held.popleft()
                self._receive(index, output)
            else:
                leased_for = output
                await self._account.lease(shortfall)
        self._waiter = None
