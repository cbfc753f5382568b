"""Turns a sequence's grant of tokens into its chunk of a plan."""

from msgspec import Struct

from kvgrove.engine.plan import Chunk
from kvgrove.engine.scheduling.blending import moves_ahead
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.tree.segments import SegmentIndex

_PLACEHOLDER = [0]


class ScheduledChunk(Struct, gc=False):
    """A chunk that has been planned and not yet committed."""

    sequence: Sequence
    handle: Handle
    chunk: Chunk

    @property
    def is_live(self) -> bool:
        """Whether its result counts. An end drops it, and so does a preemption as a rule."""
        return self.sequence.handle is self.handle or self.sequence.is_owed_token


def schedule_chunks(grants: dict[Sequence, int], segments: SegmentIndex) -> list[ScheduledChunk]:
    """Each running sequence's next chunk, which now counts as scheduled."""
    step = []
    for sequence, granted_tokens in grants.items():
        handle, start, row = sequence.handle, sequence.scheduled_tokens, sequence.awaited_row
        assert handle is not None
        if row is not None:
            chunk = Chunk(sequence.id, start, _PLACEHOLDER, sequence.page_table, True, None, row)
            sequence.scheduled_tokens = start + 1
            sequence.forward_tokens += 1
        elif sequence.prompt_tokens <= start == len(sequence.tokens) - 1:
            chunk = _schedule_decode(sequence)
        else:
            chunk = _schedule_prompt(sequence, handle, granted_tokens, segments)
        step.append(ScheduledChunk(sequence, handle, chunk))
    return step


def _schedule_decode(sequence: Sequence) -> Chunk:
    """Its last output token, behind those that its recurrent state has yet to see."""
    start = sequence.scheduled_tokens - sequence.refed_tokens
    token_ids = sequence.tokens[start:].tolist()
    sequence.refed_tokens = 0
    sequence.scheduled_tokens += 1
    sequence.forward_tokens += len(token_ids)
    return Chunk(sequence.id, start, token_ids, sequence.page_table, True)


def _schedule_prompt(
    sequence: Sequence, handle: Handle, granted_tokens: int, segments: SegmentIndex
) -> Chunk:
    """With blending, the chunk runs from one move to the next."""
    stop = len(sequence.tokens)
    move = None
    if sequence.caching.segments and sequence.scheduled_tokens < sequence.prompt_tokens:
        for ahead in moves_ahead(segments, sequence, handle):
            if move is None and ahead.start == sequence.scheduled_tokens:
                move = ahead
                sequence.scheduled_tokens += move.tokens
            elif ahead.start > sequence.scheduled_tokens:
                stop = ahead.start
                break
    start = sequence.scheduled_tokens
    stop = min(start + granted_tokens, stop)
    samples = stop == len(sequence.tokens) and sequence.max_output_tokens > 0
    token_ids = sequence.tokens[start:stop].tolist()
    chunk = Chunk(sequence.id, start, token_ids, sequence.page_table, samples, move)
    sequence.scheduled_tokens = stop
    sequence.forward_tokens += chunk.new_tokens
    return chunk
