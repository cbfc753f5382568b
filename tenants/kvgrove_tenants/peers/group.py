"""One gateway's membership in the group of gateways that share a database."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.peers.mailbox import Mailbox
from kvgrove_tenants.peers.membership import Membership
from kvgrove_tenants.peers.rpc import PeerRpc


class PeerGroup:
    """This gateway's id, who else is alive, and the means to reach them."""

    def __init__(self, database: Database, key: bytes) -> None:
        """`key` encrypts calls, and is the same on every gateway."""
        self.id = uuid.uuid4().hex
        self.changes = database.changes
        self.membership = Membership(database, self.id)
        self.rpc = PeerRpc(Mailbox(database, key, self.id), self.membership, self.changes)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Be a member until the block ends. Joining is one transaction, and waits for nobody."""
        await self.changes.start()
        async with self.rpc.running(), self.membership.running():
            yield
