"""Each tenant's latest replies, which later replies of the same namespace draft from."""

import heapq
import math
from collections import deque
from typing import NamedTuple

from kvgrove_radix.accounting.requests import CacheRequest
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.tree.node import Namespace, Session
from kvgrove_radix.tree.tokens import Tokens, as_tokens

BOUNDARY = 2**32 - 1  # follows each reply. It is no token, so no match runs across it
CAPACITY_TOKENS = 1 << 21
# A search reads all of a namespace's replies, so this bounds its time.
TENANT_TOKENS = 1 << 17
# What a reply's bookkeeping is charged as, which bounds the number of replies and of namespaces.
OVERHEAD_TOKENS = 32
_LEAD_IN_TOKENS = 4  # of the prompt's end, so that a reply's first tokens can be found
_SWEEP_SECONDS = 1.0
_NOTHING = as_tokens()


class _Reply(NamedTuple):
    namespace: Namespace
    session: Session | None
    tokens: int
    ended_at: float


class _TenantHistory:
    def __init__(self) -> None:
        self.replies: deque[_Reply] = deque()  # oldest first
        self.texts: dict[Namespace, Tokens] = {}  # each namespace's replies, in the same order
        self.sessions: set[Session] = set()  # at least those that have a reply here
        self.charged_tokens = 0

    def append(self, reply: _Reply, tokens: Tokens) -> None:
        self.replies.append(reply)
        self.texts.setdefault(reply.namespace, as_tokens()).extend(tokens)
        self.charged_tokens += reply.tokens + OVERHEAD_TOKENS
        if reply.session is not None:
            self.sessions.add(reply.session)

    def drop_oldest(self) -> int:
        """Returns the tokens that it was charged as."""
        reply = self.replies.popleft()
        text = self.texts[reply.namespace]
        del text[: reply.tokens]
        if not text:
            del self.texts[reply.namespace]
        self.charged_tokens -= reply.tokens + OVERHEAD_TOKENS
        return reply.tokens + OVERHEAD_TOKENS

    def without_ended_sessions(self) -> "_TenantHistory":
        if all(session.listed for session in self.sessions):
            return self
        kept = _TenantHistory()
        starts = dict.fromkeys(self.texts, 0)
        for reply in self.replies:
            start = starts[reply.namespace]
            starts[reply.namespace] += reply.tokens
            if reply.session is None or reply.session.listed:
                kept.append(reply, self.texts[reply.namespace][start : start + reply.tokens])
        return kept


class ReplyHistory:
    """Keeps a reply only if its KV was stored, and no longer than the tenant's rules keep KV.

    When it is full, the tenant that holds most for its weight loses its oldest reply.
    """

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._tenants: dict[str, _TenantHistory] = {}
        self._swept_at = -math.inf
        self.charged_tokens = 0

    def text_of(self, namespace: Namespace) -> Tokens:
        """The namespace's replies, oldest first. It is valid until the history next changes."""
        own = self._tenants.get(namespace.tenant_id)
        return own.texts.get(namespace, _NOTHING) if own else _NOTHING

    def add(self, request: CacheRequest, tokens: Tokens, prompt_tokens: int) -> None:
        """Note the reply of a sequence that has ended."""
        session = request.session
        if not request.stores or (session is not None and not session.listed):
            return
        if len(tokens) < prompt_tokens + 2:
            return  # a first token is never drafted
        start = max(prompt_tokens - _LEAD_IN_TOKENS, 0)
        text = tokens[start : start + TENANT_TOKENS // 2]
        text.append(BOUNDARY)
        own = self._tenants.setdefault(request.namespace.tenant_id, _TenantHistory())
        now = self._cache.pool.clock.seconds
        own.append(_Reply(request.namespace, session, len(text), now), text)
        self.charged_tokens += len(text) + OVERHEAD_TOKENS
        while own.charged_tokens > TENANT_TOKENS:
            self.charged_tokens -= own.drop_oldest()
        if self.charged_tokens > CAPACITY_TOKENS:
            self._make_room()

    def purge(self, tenant_id: str | None) -> None:
        """Remove the replies of a tenant, or of all."""
        for each in list(self._tenants) if tenant_id is None else [tenant_id]:
            if own := self._tenants.pop(each, None):
                self.charged_tokens -= own.charged_tokens

    def advance(self) -> None:
        """Now and then, remove what has expired. Call it after the cache's clock has moved."""
        now = self._cache.pool.clock.seconds
        if now - self._swept_at >= _SWEEP_SECONDS:
            self._swept_at = now
            for tenant_id in list(self._tenants):
                self.expire(tenant_id)

    def expire(self, tenant_id: str) -> None:
        """Remove a tenant's replies whose sessions have ended, or that are past its idle limit."""
        if (old := self._tenants.get(tenant_id)) is None:
            return
        self.charged_tokens -= old.charged_tokens
        own = self._tenants[tenant_id] = old.without_ended_sessions()
        idle_seconds = self._cache.accounts.rules.share_of(tenant_id).max_idle_seconds
        if idle_seconds is not None:
            expired_at = self._cache.pool.clock.seconds - idle_seconds
            while own.replies and own.replies[0].ended_at <= expired_at:
                own.drop_oldest()
        self.charged_tokens += own.charged_tokens
        if not own.replies:
            del self._tenants[tenant_id]

    def _make_room(self) -> None:
        """Free a sixteenth at once, so that the tenants are seldom ranked."""
        fullest = [(-self._level(tenant_id), tenant_id) for tenant_id in self._tenants]
        heapq.heapify(fullest)
        while self.charged_tokens > CAPACITY_TOKENS - CAPACITY_TOKENS // 16:
            _, tenant_id = heapq.heappop(fullest)
            own = self._tenants[tenant_id]
            self.charged_tokens -= own.drop_oldest()
            if own.replies:
                heapq.heappush(fullest, (-self._level(tenant_id), tenant_id))
            else:
                del self._tenants[tenant_id]

    def _level(self, tenant_id: str) -> float:
        weight = self._cache.accounts.rules.share_of(tenant_id).weight
        return self._tenants[tenant_id].charged_tokens / weight
