"""The store's side of a gateway, and a network path to PostgreSQL that a test can break."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

from kvgrove.gateway.authentication import Authenticator
from kvgrove_tenants.crypto.api_keys import digest
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.peers.group import PeerGroup


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def gateway(url, **options):
    database = await Database.open(url, **options)
    store = TenantStore(database, Vault(bytes(32)))
    peers = PeerGroup(database, bytes(32))
    auth = Authenticator(store, None)
    try:
        async with peers.running():
            await auth.start()
            yield SimpleNamespace(
                database=database,
                store=store,
                peers=peers,
                knows=lambda key: auth.directory.holder(digest(key)) is not None,
            )
    finally:
        await auth.close()
        await database.close()


class Relay:
    """Forwards a loopback port to the test's PostgreSQL, until it is told to drop what it gets."""

    def __init__(self, postgres):
        self.silent = False
        self.connections = 0
        self._path = f"{postgres.folder}/.s.PGSQL.{postgres.port}"

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _serve(self, reader, writer):
        self.connections += 1
        server_reader, server_writer = await asyncio.open_unix_connection(self._path)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                self._copy(reader, server_writer), self._copy(server_reader, writer)
            )

    async def _copy(self, reader, writer):
        try:
            while data := await reader.read(65536):
                if not self.silent:
                    writer.write(data)
        except ConnectionError:
            pass
        finally:
            writer.close()
