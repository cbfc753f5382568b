"""The server's own wiring over a test's store, with no socket and no background work."""

from kvgrove.gateway.limits import Limits
from kvgrove.gateway.state import LoadedModel, ServerState
from kvgrove.server.wiring import wire
from kvgrove.settings import Settings
from kvgrove_tenants.peers.group import PeerGroup
from kvgrove_tenants.usage.ledger import Ledger


def peers_of(store):
    return PeerGroup(store.database, store.vault.operator_key("gateway calls"))


def wired(store, authenticator, settings=None, *, limits=None, state=None, ledger=None, peers=None):
    """A gateway whose model is still loading."""
    return wire(
        settings or Settings(),
        limits or Limits(),
        state or ServerState(),
        store,
        authenticator,
        ledger or Ledger(store.database),
        peers or peers_of(store),
        scripts=[],
    )


async def begin_serving(wiring, fleet, renderer):
    wiring.begin_warming(LoadedModel(fleet, renderer))
    await fleet.ready()
    wiring.gateway.state.begin_serving()
