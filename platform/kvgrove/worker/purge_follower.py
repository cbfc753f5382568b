"""A worker's side of purges: it compares each tenant's purge generation with the one it had."""

from msgspec.structs import replace

from kvgrove.engine.engine import Engine
from kvgrove.protocol import (
    Purge,
    Purged,
    PurgeGeneration,
    SessionQuery,
    Sessions,
    Submit,
    SyncPurges,
)
from kvgrove_radix.tree.node import OPERATOR

_REMEMBERED_RESULTS = 4096


class PurgeFollower:
    """Applies purges to an engine.

    Until the first `SyncPurges`, every tenant exists and none has been purged.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._generations: dict[str, PurgeGeneration] = {}  # of the tenants that it serves
        self._is_synced = False
        # The tokens that no gateway has asked about yet, by tenant id and session id.
        self._results: dict[tuple[str | None, str], int] = {}

    def sync(self, sync: SyncPurges) -> None:
        """Remove what each change of generation stands for, however many purges it spans."""
        changes = dict(sync.generations)
        if sync.is_complete:
            changes |= dict.fromkeys(self._generations.keys() - changes.keys())
        before = {tenant_id: self._generations.pop(tenant_id, None) for tenant_id in changes}
        self._generations |= {key: each for key, each in changes.items() if each is not None}
        self._is_synced = True
        self._engine.tiers.use_generations(self._generations)

        # The operator's generation changes with a purge of all tenants.
        old_all, new_all = before.get(OPERATOR.tenant_id), changes.get(OPERATOR.tenant_id)
        purges_all = old_all is not None and new_all is not None and old_all.id != new_all.id
        if purges_all:
            self._purge(None)
        for tenant_id, new in changes.items():
            old = before[tenant_id]
            if old is None:
                self._add_tenant(tenant_id, new)
            elif new is None:
                self._forget(tenant_id)
            elif old.id != new.id and not purges_all:
                self._purge(tenant_id)
            elif old.closes < new.closes:
                self._close_sessions(tenant_id, old.closes, new)
        if sync.is_complete:
            self._results.clear()  # those purges were answered long ago

    def submit(self, submit: Submit) -> None:
        """Start a sequence. It stores nothing if a purge came after its request had arrived."""
        caching, current = submit.caching, self._generations.get(submit.tenant_id)
        if current is not None and current.overtakes(caching):
            submit = replace(submit, caching=caching.without_storing())
        self._engine.submit(submit)
        if current is None and self._is_synced:
            self._forget(submit.tenant_id)  # its gateway has yet to hear that the tenant left

    def take_result(self, tenant_id: str | None, session_id: str) -> int:
        """The tokens that such a purge removed from the pool. Only the first to ask gets them."""
        return self._results.pop((tenant_id, session_id), 0)

    def _add_tenant(self, tenant_id: str, generation: PurgeGeneration | None) -> None:
        """A tenant may come back from its dedicated worker while it still has sequences here."""
        account = self._engine.cache.accounts.by_tenant.get(tenant_id)
        if generation is not None and account is not None:
            account.forgotten = False

    def _forget(self, tenant_id: str) -> None:
        self._engine.answer(Purge(0, tenant_id, forget=True))
        self._results = {key: each for key, each in self._results.items() if key[0] != tenant_id}

    def _purge(self, tenant_id: str | None) -> None:
        answer = self._engine.answer(Purge(0, tenant_id))
        assert isinstance(answer, Purged)
        self._add_result(tenant_id, "", answer.tokens)

    def _close_sessions(self, tenant_id: str, old_closes: int, new: PurgeGeneration) -> None:
        engine = self._engine
        listed = engine.cache.leases.sessions.get(tenant_id, ())
        for session_id in {*listed, *engine.tiers.session_ids(tenant_id)}:
            if new.closed_since(old_closes, session_id):
                answer = engine.answer(SessionQuery(0, tenant_id, session_id, "close"))
                assert isinstance(answer, Sessions)
                tokens = sum(session.own_tokens for session in answer.sessions)
                self._add_result(tenant_id, session_id, tokens)

    def _add_result(self, tenant_id: str | None, session_id: str, tokens: int) -> None:
        self._results[tenant_id, session_id] = self.take_result(tenant_id, session_id) + tokens
        if len(self._results) > _REMEMBERED_RESULTS:
            del self._results[next(iter(self._results))]
