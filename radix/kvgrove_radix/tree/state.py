"""How many pages a model's state takes: all that it keeps beside its full-attention KV."""

from typing import NamedTuple


class StateSize(NamedTuple):
    """A state is its recurrent pages, then one window block for each page of tokens in its window.

    A window block is `block_pages` pages, which hold one page of tokens in all window layers.
    Blocks are numbered as the sequence's KV pages are.
    """

    page_tokens: int
    recurrent_pages: int = 0
    window_tokens: int = 0  # a query sees so many tokens, its own included
    block_pages: int = 0
    chunk_tokens: int = 0  # the most tokens that one step computes of a sequence

    def first_block(self, position: int) -> int:
        """The oldest window block that the token at this position reads."""
        return max(position - self.window_tokens + 1, 0) // self.page_tokens

    def blocks(self, start: int, stop: int) -> int:
        """The window blocks that it takes to compute tokens[start:stop], a chunk at a time."""
        if not self.block_pages:
            return 0
        most_blocks = self._pages_for(self.window_tokens - 1 + self.chunk_tokens) + 1
        return min(self._pages_for(stop) - self.first_block(start), most_blocks)

    def running_pages(self, start: int, stop: int) -> int:
        """The state's pages in a sequence that has yet to compute tokens[start:stop]."""
        return self.recurrent_pages + self.blocks(start, stop) * self.block_pages

    def snapshot_pages(self, position: int) -> int:
        """A snapshot after so many tokens: the state, and the KV page that those end inside."""
        return self.running_pages(position, position) + bool(position % self.page_tokens)

    @property
    def largest_snapshot_pages(self) -> int:
        blocks = self._pages_for(self.window_tokens) + 1
        return self.recurrent_pages + blocks * self.block_pages + 1

    def longest_tokens(self, pages: int) -> int:
        """The longest sequence whose KV and state fit in so many pages."""
        pages = max(pages - self.recurrent_pages, 0)
        most_blocks = self.blocks(0, pages * self.page_tokens)
        kv_pages = max(pages - most_blocks * self.block_pages, pages // (1 + self.block_pages))
        return kv_pages * self.page_tokens

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)
