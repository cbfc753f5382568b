"""One step's work, as integers. The scheduler writes it and the runner reads it."""

from msgspec import Struct

from kvgrove_radix.claims import PageCopy


class Chunk(Struct, array_like=True):
    """Consecutive tokens of one sequence."""

    sequence_id: int
    start: int  # the position of the first token
    token_ids: list[int]
    pages: list[int]  # the sequence's page table, which may reach past the chunk
    samples: bool  # the chunk ends the sequence so far, so its last logits pick a token


class Plan(Struct):
    copies: list[PageCopy]  # run in this order, before any chunk
    chunks: list[Chunk]
