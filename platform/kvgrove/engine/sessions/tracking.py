"""One tenant's sessions: which one a prompt continues, and the pages that they need.

A session is *live* while it has an open request, or is expected back soon. A live session is
*resident* if its pages count as part of its tenant's share, and its requests are let in at once.
"""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.sessions.returns import Kind, ReturnTimes
from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.tree.node import Namespace, Node, Snapshot
from kvgrove_radix.tree.tokens import Tokens

# A template may spell the end of a prompt otherwise once that is history.
UNSTABLE_TOKENS = 8
# A snapshot that is further than this before the end of the last prompt is of an earlier turn.
_LAST_TURN_TOKENS = 64

# The hash of a whole page, and a hash of the tokens that follow it, short of a page.
_Key = tuple[int, int]
Context = tuple[Namespace, Tokens]  # a session's last prompt and reply


@dataclass(slots=True, eq=False)
class TrackedSession:
    """A chain of requests, each of which begins with the prompt of the one before."""

    tenant: "TenantSessions"
    header: str = ""  # the session id that its last request had
    key: _Key = (0, 0)
    prompt_tokens: int = 0  # of its last request
    priority: int = 0  # likewise
    open_sequences: int = 0
    kind: Kind = ()  # of its last reply
    paused_at: float = 0.0
    due_at: float = 0.0  # when it is expected back
    is_live: bool = False
    # While it is live: its whole pages that are neither pinned nor published, and all the others
    # that it needs, such as those of its snapshots.
    hashes: list[int] = field(default_factory=list)
    extra_pages: int = 0

    @property
    def pages(self) -> int:
        return len(self.hashes) + self.extra_pages


class TenantSessions:
    """The sessions of one tenant. A page that several residents share counts once."""

    def __init__(self, account: PageAccount, page_tokens: int) -> None:
        self.account = account
        self.returns = ReturnTimes()
        self.known: dict[TrackedSession, None] = {}  # least recently used first
        self.residents: dict[TrackedSession, None] = {}  # longest resident first
        self.parked: list[Sequence] = []  # those that wait for room, the next one first
        self.outside_pages = 0  # of the live sessions that are not resident
        self._page_tokens = page_tokens
        self._by_key: dict[int, dict[int, TrackedSession]] = {}
        self._by_header: dict[str, TrackedSession] = {}
        self._owners: dict[int, TrackedSession] = {}  # a live one for each page's hash
        self._resident_hashes: Counter[int] = Counter()
        self._resident_extra_pages = 0
        self._contexts: dict[TrackedSession, Context] = {}  # to prefetch, oldest first
        self._context_tokens = 0

    # Identity

    def find(self, tokens: Tokens, hashes: list[int], header: str) -> TrackedSession | None:
        """The session that a prompt continues or repeats. `hashes` are of its whole pages."""
        for page in range(len(hashes), 0, -1):
            if (by_tail := self._by_key.get(hashes[page - 1])) is None:
                continue
            edge = page * self._page_tokens
            for stop in range(min(edge + self._page_tokens - 1, len(tokens)), edge - 1, -1):
                session = by_tail.get(hash(tokens[edge:stop].tobytes()))
                if session is None or len(tokens) < session.prompt_tokens:
                    continue
                if not session.open_sequences or len(tokens) == session.prompt_tokens:
                    return session
        session = self._by_header.get(header)
        return None if session is None or session.open_sequences else session

    def remember(
        self, session: TrackedSession, tokens: Tokens, hashes: list[int], header: str
    ) -> None:
        """File a session under its newest prompt, which has a page before its unstable end."""
        self.forget(session)
        stop = len(tokens) - UNSTABLE_TOKENS
        pages = stop // self._page_tokens
        session.key = hashes[pages - 1], hash(tokens[pages * self._page_tokens : stop].tobytes())
        session.prompt_tokens = len(tokens)
        session.header = header
        self.known[session] = None
        self._by_key.setdefault(session.key[0], {})[session.key[1]] = session
        if header:
            self._by_header[header] = session

    def forget(self, session: TrackedSession) -> None:
        self.known.pop(session, None)
        self.take_context(session)
        page_hash, tail_hash = session.key
        by_tail = self._by_key.get(page_hash, {})
        if by_tail.get(tail_hash) is session:
            del by_tail[tail_hash]
            if not by_tail:
                del self._by_key[page_hash]
        if self._by_header.get(session.header) is session:
            del self._by_header[session.header]

    def keep_context(self, session: TrackedSession, context: Context, most_tokens: int) -> None:
        """Keep it until it is taken, the session's next request comes, or newer ones need room."""
        self.take_context(session)
        self._contexts[session] = context
        self._context_tokens += len(context[1])
        while self._context_tokens > most_tokens:
            self.take_context(next(iter(self._contexts)))

    def take_context(self, session: TrackedSession) -> Context | None:
        if (context := self._contexts.pop(session, None)) is not None:
            self._context_tokens -= len(context[1])
        return context

    def owner_of(self, leaf: Node) -> TrackedSession | None:
        """The live session whose next request would use a leaf of the tree."""
        if not isinstance(leaf, Snapshot):
            # Its first page may be shared, and its last ones may be of a reply that was not kept.
            owners = map(self._owners.get, (*leaf.hashes[-2:], leaf.hashes[0]))
            return next(filter(None, owners), None)
        if leaf.parent is None or not leaf.parent.hashes:
            return None
        owner = self._owners.get(leaf.parent.hashes[-1])
        if owner is None or leaf.is_shared:
            return owner
        return owner if leaf.position >= owner.prompt_tokens - _LAST_TURN_TOKENS else None

    # Pages

    @property
    def resident_pages(self) -> int:
        return len(self._resident_hashes) + self._resident_extra_pages

    def added_pages(self, session: TrackedSession) -> int:
        """What the residents would need more, with this session among them."""
        hashes = self._resident_hashes
        return session.pages - bisect_left(session.hashes, True, key=lambda h: h not in hashes)

    def resize(self, session: TrackedSession, hashes: list[int], extra_pages: int) -> None:
        """Give a session other pages. It costs only as much as they differ."""
        old = session.hashes
        both = range(min(len(old), len(hashes)))
        common = bisect_left(both, True, key=lambda page: old[page] != hashes[page])
        for page_hash in old[common:]:
            if self._owners.get(page_hash) is session:
                del self._owners[page_hash]
        self._owners.update(dict.fromkeys(hashes[common:], session))
        if session in self.residents:
            self._uncount(old[common:])
            self._resident_hashes.update(hashes[common:])
            self._resident_extra_pages += extra_pages - session.extra_pages
        else:
            self.outside_pages += len(hashes) + extra_pages - session.pages
        session.hashes = hashes
        session.extra_pages = extra_pages

    def add_resident(self, session: TrackedSession) -> None:
        self.residents[session] = None
        self._resident_hashes.update(session.hashes)
        self._resident_extra_pages += session.extra_pages
        self.outside_pages -= session.pages

    def remove_resident(self, session: TrackedSession) -> None:
        del self.residents[session]
        self._uncount(session.hashes)
        self._resident_extra_pages -= session.extra_pages
        self.outside_pages += session.pages

    def _uncount(self, hashes: list[int]) -> None:
        counts = self._resident_hashes
        for page_hash in hashes:
            if (count := counts.pop(page_hash)) > 1:
                counts[page_hash] = count - 1
