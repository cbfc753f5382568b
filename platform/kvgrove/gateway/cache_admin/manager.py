"""Keeps the workers' caches under the rules that settings and tenants' configs add up to."""

import asyncio
import copy
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from kvgrove.cluster.fleet import Fleet
from kvgrove.gateway.cache_admin.bounds import CacheBounds
from kvgrove.gateway.cache_admin.purges import PurgeControl
from kvgrove.gateway.cache_admin.tiers import TierControl
from kvgrove.gateway.preparation.lengths import ContextLimit, too_long
from kvgrove.gateway.preparation.prepare import PreparedRequest
from kvgrove.gateway.refusal import Cause, Refusal, shown
from kvgrove.gateway.state import ServerState
from kvgrove.protocol import Stats
from kvgrove.settings import Settings, Source
from kvgrove_radix.report import SessionReport
from kvgrove_radix.rules import NO_PIN_LIMIT, Rules, Share
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.directory.own_values import Values

SettingSource = Literal[Source, "rest"]

# For each field of `TenantConfig` that the worker needs, its name in a `Share`.
SHARE_FIELDS = {
    "weight": "weight",
    "cache_reserved_tokens": "reserved_tokens",
    "cache_max_tokens": "max_tokens",
    "cache_max_pinned_tokens": "max_pinned_tokens",
    "cache_max_idle_seconds": "max_idle_seconds",
    "session_ttl_seconds": "session_ttl_seconds",
    "max_sessions": "max_sessions",
}
_STARTUP_NAMES = {
    "policy": "eviction_policy",
    "max_pinned_fraction": "max_pinned_fraction",
    "session_branches": "session_branches",
}
_DEFAULT_SHARE = Share()
_SHARED = ""
# Rules travel whole, so the shares of new tenants wait for company, or until they are needed.
_NEWCOMER_SECONDS = 0.5


class Sourced(NamedTuple):
    values: Values
    sources: dict[str, SettingSource]


class CacheManager:
    """The gateway's view of the workers' caches: their rules, their room and their sessions.

    It lives on the event loop. While the model loads, what needs a worker raises `Refusal`.
    """

    def __init__(
        self,
        state: ServerState,
        directory: TenantDirectory,
        tiers: TierControl,
        purges: PurgeControl,
        settings: Settings,
    ) -> None:
        self.tiers = tiers
        self.purges = purges
        self.is_enabled = settings.enable_prefix_caching
        self.page_tokens = settings.block_size
        # What each of the pool's settings goes back to when it is reset.
        self.startup_settings = {
            name: getattr(settings, flag) for name, flag in _STARTUP_NAMES.items()
        }
        self._state = state
        self._directory = directory
        self._startup = settings
        self._settings: Values = {}
        self._shares: dict[str, Share] = {}  # those that differ from the default
        self._rules: Rules | None = None
        self._dedicated: set[str] = set()  # tenants
        self._bounds: dict[str, CacheBounds] = {}  # by dedicated tenant, and the shared replicas'
        self._newcomers: set[str] = set()  # the worker has yet to hear of their shares
        self._timer: asyncio.TimerHandle | None = None
        self._listings: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def start(self) -> None:
        """Send the loaded workers their rules, and follow changes from now on."""
        fleet = self.fleet
        tenant_ids = self._directory.tenant_names()
        self._settings = self.settings().values
        self._rules = None
        self.tiers.update(tenant_ids)
        self._update_shares(tenant_ids)
        self.purges.start()
        self._bounds[_SHARED] = CacheBounds(fleet.info, self.page_tokens, self.rules)
        self._move(self._update_isolation(tenant_ids))
        self._send()
        self._directory.subscribe_to_cache_changes(self._follow)
        reserved_tokens = sum(
            each.reserved_tokens for each in fleet.rules_of(_SHARED).shares.values()
        )
        if reserved_tokens > fleet.info.capacity_tokens:
            logging.getLogger(__name__).warning(
                "Tenants reserve %d tokens, and the KV pool holds %d. Each gets %.0f%% of its "
                "cache_reserved_tokens until reserves are lowered or the pool is larger.",
                reserved_tokens,
                fleet.info.capacity_tokens,
                100 * fleet.info.capacity_tokens // reserved_tokens,
            )

    @property
    def fleet(self) -> Fleet:
        return self._state.fleet

    @property
    def rules(self) -> Rules:
        """The rules in force. The object never changes, so a thread may read it."""
        if self._rules is None:
            self._rules = Rules(shares=dict(self._shares), **self._settings)
        return self._rules

    def settings(self) -> Sourced:
        """The pool's settings. A value that was set over REST beats the one from the start."""
        found = Sourced({}, {})
        stored = self._directory.cache_settings
        for name, startup_name in _STARTUP_NAMES.items():
            found.values[name] = stored.get(name, self.startup_settings[name])
            found.sources[name] = "rest" if name in stored else self._startup.source(startup_name)
        return found

    async def stats(self, tenant_id: str | None = None) -> Stats:
        if tenant_id in self._newcomers or (tenant_id is None and self._newcomers):
            self._send()
        return await self.fleet.stats(tenant_id)

    # A request's way

    def context_limit(self, caller: Caller) -> ContextLimit:
        """The most tokens that a tenant's request may have. Call it before submitting one."""
        if caller.tenant_id in self._newcomers:
            self._send()
        return self._bounds_of(caller.tenant_id).context_limit(caller.tenant_id)

    async def check_room(self, caller: Caller, prepared: PreparedRequest) -> None:
        """Refuse a prompt that pins and others' reserves leave no room for, even if nothing ran.

        All that pins or publishes must pass here, so that other prompts are known to be in doubt.
        """
        tenant_id = caller.tenant_id
        fleet, bounds = self.fleet, self._bounds_of(tenant_id)
        # One that is past the limit came before the limit was lowered, and the worker lets it run.
        in_doubt = range(bounds.sure_tokens(tenant_id), bounds.context_limit(tenant_id).tokens)
        doubtful = [each for each in prepared.prompts if len(each.token_ids) in in_doubt]
        answers = await asyncio.gather(
            *(
                fleet.look_up(tenant_id, each.caching, each.token_ids, each.route)
                for each in doubtful
            )
        )
        for prompt, answer in zip(doubtful, answers, strict=True):
            if (tokens := len(prompt.token_ids)) > answer.room_tokens:
                limit = ContextLimit(
                    answer.room_tokens,
                    f"The maximum context length is now {answer.room_tokens} tokens, because "
                    "pinned prefixes and reserved shares take the rest of the KV cache",
                )
                raise too_long(tokens, f"{tokens} tokens", prepared.prompt_param, limit)
        for prompt in prepared.prompts:
            if prompt.caching.pin or tenant_id == OPERATOR.tenant_id:
                # A tenant's pins go with it when its isolation changes.
                for each in self._bounds.values():
                    each.expect_pin(len(prompt.token_ids))

    # Sessions and purges

    async def sessions(self, tenant_id: str, after_id: str, limit: int) -> list[SessionReport]:
        """One at a time for a tenant: the worker answers all that it is asked before a step."""
        async with self._listings.setdefault(tenant_id, asyncio.Lock()):
            return await self.fleet.sessions(tenant_id, after_id, limit)

    async def session(self, tenant_id: str, session_id: str) -> SessionReport:
        return _found(session_id, await self.fleet.session(tenant_id, session_id, "get"))

    async def extend_session(
        self, tenant_id: str, session_id: str, seconds: float | None
    ) -> SessionReport:
        extending = self.fleet.session(tenant_id, session_id, "extend", seconds)
        return _found(session_id, await extending)

    async def purged_tokens(self, tenant_id: str | None, session_id: str) -> int:
        """Wait for the workers to follow a purge that was read, and count what they removed."""
        if tenant_id is not None and session_id:
            self.purges.note_closed(tenant_id, session_id)
        return await self.fleet.purged_tokens(tenant_id, session_id)

    # Following changes

    def _follow(self, tenant_ids: Collection[str], new_ids: Collection[str]) -> None:
        changed = self._update_shares(tenant_ids)
        moved = self._update_isolation(tenant_ids)
        changed |= self.tiers.update(tenant_ids)
        self.purges.follow(tenant_ids)
        settings = self._settings
        self._settings = self.settings().values
        if not changed and not moved and settings == self._settings:
            return
        self._rules = None
        self._move(moved)
        if moved or settings != self._settings or not changed.issubset(new_ids):
            self._send()
        else:
            self._newcomers |= changed
            if self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(_NEWCOMER_SECONDS, self._send)

    def _update_shares(self, tenant_ids: Iterable[str]) -> set[str]:
        """Returns the tenants whose shares are not what they were."""
        changed = set()
        made: dict[object, Share] = {}  # the tenants of a plan mostly have equal values
        for tenant_id in tenant_ids:
            values = self._directory.cache_values(tenant_id)
            in_effect = {} if values is None else values.in_effect
            key = tuple(in_effect.items())
            if key not in made:
                made[key] = share_of(in_effect)
            share = made[key]
            if share != self._shares.pop(tenant_id, _DEFAULT_SHARE):
                changed.add(tenant_id)
            if share != _DEFAULT_SHARE:
                self._shares[tenant_id] = share
        return changed

    def _update_isolation(self, tenant_ids: Iterable[str]) -> set[str]:
        """Returns the tenants that have become dedicated, or ceased to be."""
        is_dedicated = self._directory.is_dedicated
        moved = {each for each in tenant_ids if is_dedicated(each) != (each in self._dedicated)}
        self._dedicated ^= moved
        return moved

    def _move(self, tenant_ids: Iterable[str]) -> None:
        for tenant_id in tenant_ids:
            self.fleet.isolate(tenant_id, tenant_id in self._dedicated)
            if tenant_id in self._dedicated:
                self._bounds[tenant_id] = copy.copy(self._bounds[_SHARED])
            else:
                del self._bounds[tenant_id]

    def _send(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
        self._newcomers = set()
        self.fleet.configure(self.rules, dict(self.tiers.terms), self._directory.log_position)
        for tenant_id, bounds in self._bounds.items():
            bounds.configure(self.fleet.rules_of(tenant_id))

    def _bounds_of(self, tenant_id: str) -> CacheBounds:
        self._state.check_loaded()
        return self._bounds.get(tenant_id) or self._bounds[_SHARED]


def share_of(values: Mapping[str, Any]) -> Share:
    """From fields of `TenantConfig`. Those that are missing have their defaults."""
    given = {name: values[field] for field, name in SHARE_FIELDS.items() if field in values}
    if "max_pinned_tokens" in given and given["max_pinned_tokens"] is None:  # set to "unlimited"
        given["max_pinned_tokens"] = NO_PIN_LIMIT
    return Share(**given) if given else _DEFAULT_SHARE


def _found(session_id: str, session: SessionReport | None) -> SessionReport:
    if session is None:
        raise Refusal(
            Cause.NOT_FOUND,
            f"There is no session {shown(session_id)}. It may have expired or been closed. A "
            "request with an `x-session-id` header begins one.",
        )
    return session
