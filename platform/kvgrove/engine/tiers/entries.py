"""What a tier holds: runs of whole pages, known by digests of their prefixes."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from kvgrove.engine.tiers.storage import HostPages
from kvgrove_radix.tree.node import OPERATOR, Namespace
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens

# The tree's hashes only explain and rank. These decide which KV a request gets, so they are long.
DIGEST_BYTES = 20
PUBLISHED_DIGEST_BYTES = 8  # these only decide what is erased
_INDEX_BYTES = 3


class Retention(NamedTuple):
    """All that decides how long an entry lasts."""

    kept_until: float  # by the wall clock: its last use, or the end of its lease if that is later
    session_id: str = ""  # the only session that has used it

    def joined(self, other: "Retention") -> "Retention":
        session_id = self.session_id if self.session_id == other.session_id else ""
        return Retention(max(self.kept_until, other.kept_until), session_id)


@dataclass(slots=True, eq=False)
class TierEntry:
    tenant_id: str
    first_page: int  # how many pages of the prefix come before it
    digests: list[bytes]  # one for each page
    retention: Retention
    hashes: list[int] = field(default_factory=list)  # the tree's, for miss reasons and the router
    closes: int = 0  # how many sessions its tenant had closed when it was last used
    published: bytes = b""  # the digest of the published prefix that it continues, if any
    data: Future[HostPages] | None = None  # while its KV is in memory
    name: str = ""  # of its file
    is_listed: bool = False

    @property
    def begins_snapshot(self) -> bool:
        """Whether its first page is a snapshot's first. Rarely, a KV page's digest looks so too."""
        return self.digests[0].endswith(bytes(_INDEX_BYTES))


def published_digests(tokens: Tokens, page_tokens: int) -> list[bytes]:
    """For each whole page of a published prompt, how entries that continue it there name it."""
    return [each[:PUBLISHED_DIGEST_BYTES] for each in page_digests(OPERATOR, tokens, page_tokens)]


def snapshot_digests(
    namespace: Namespace, previous: bytes, tokens: Tokens, pages: int
) -> list[bytes]:
    """For each page of a snapshot after `tokens`, which follow the page with digest `previous`.

    A tier numbers these pages as if they went on from that one.
    """
    text = ascii((tuple(namespace), previous)).encode() + tokens.tobytes()
    stem = blake2b(text, digest_size=DIGEST_BYTES - _INDEX_BYTES, person=b"snapshot").digest()
    return [stem + index.to_bytes(_INDEX_BYTES) for index in range(pages)]


def page_digests(namespace: Namespace, tokens: Tokens, page_tokens: int) -> list[bytes]:
    """For each whole page, a digest of the namespace and of every token up to the page's end."""
    state = blake2b(ascii(tuple(namespace)).encode(), digest_size=DIGEST_BYTES)
    data, size = memoryview(tokens.tobytes()), page_tokens * TOKEN_BYTES
    digests = []
    for stop in range(size, len(data) + 1, size):
        state.update(data[stop - size : stop])
        digests.append(state.digest())
    return digests
