"""Finds out what a prompt would have reused, had it not been removed from the tree."""

from dataclasses import dataclass

from kvgrove_radix.tree.hashes import PageHasher, snapshot_mark
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.removals import Loss, Removals, SnapshotMiss
from kvgrove_radix.tree.tokens import Tokens


@dataclass(frozen=True, slots=True)
class Misses:
    """The removals that concern one prompt, of which tokens[:stop] could have been reused."""

    removals: Removals
    hasher: PageHasher
    page_tokens: int
    namespace: Namespace
    tokens: Tokens
    stop: int

    def loss(self, matched_tokens: int, previous: int) -> Loss | None:
        """The KV after a match. `previous` is the hash of the last whole page that matched."""
        namespace, tokens = self.namespace, self.tokens
        edge = matched_tokens - matched_tokens % self.page_tokens
        cause = None
        for page_hash in self.hasher.chain(namespace, tokens, edge, len(tokens), previous):
            if (found := self.removals.cause_of(page_hash)) is None:
                break
            edge = min(edge + self.page_tokens, len(tokens))
            previous = page_hash
            cause = cause or found
        # The entry may have ended inside the next page.
        for end in range(min(edge + self.page_tokens - 1, len(tokens)), edge, -1):
            (page_hash,) = self.hasher.chain(namespace, tokens, edge, end, previous)
            if found := self.removals.cause_of(page_hash):
                edge, cause = end, cause or found
                break
        lost_tokens = min(edge, self.stop) - matched_tokens
        return Loss(cause, lost_tokens) if cause and lost_tokens > 0 else None

    def snapshot(self, start: int, matched_tokens: int, hashes: list[int]) -> SnapshotMiss | None:
        """Why it resumes at `start`. `hashes` has that of the page before each matched edge."""
        size = self.page_tokens
        for page in range(len(hashes) - 1, start // size - 1, -1):
            if page and not self.removals.cause_of(snapshot_mark(hashes[page])):
                continue
            edge = page * size
            for end in range(min(edge + size - 1, self.stop), max(edge - 1, start), -1):
                identity = self.hasher.snapshot(self.namespace, hashes[page], self.tokens[edge:end])
                if cause := self.removals.cause_of(identity):
                    return SnapshotMiss(max(matched_tokens, end), cause)
        return SnapshotMiss(matched_tokens, None) if matched_tokens > start else None
