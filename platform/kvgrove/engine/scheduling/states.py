"""The part of a plan that a model with state needs: its tables, and the copies into snapshots."""

from kvgrove.engine.plan import Chunk, ChunkState, Plan, page_table
from kvgrove_radix.accounting.requests import Handle, StateCopy
from kvgrove_radix.stateful import StatefulCache, state_of


def add_state(cache: StatefulCache, handle: Handle, chunk: Chunk, plan: Plan) -> None:
    """Give a chunk that has just been scheduled its state, and the plan that chunk's copies."""
    state, recurrent_pages = state_of(handle), cache.size.recurrent_pages
    saves = []
    for position, _, targets in cache.begin_chunk(handle, chunk.start, chunk.stop):
        sources = cache.pages_at(handle, position)
        if position == chunk.start:  # the state has just been restored from a tier
            plan.loads.append(StateCopy(sources, targets))
            continue
        # The kernels write the recurrent state as they pass. KV is still there after the chunk.
        first = 1 if position % cache.page_tokens else 0
        stop = first + recurrent_pages
        if recurrent_pages:
            saves.append((position, page_table(targets[first:stop])))
        if kv_targets := targets[:first] + targets[stop:]:
            plan.saves.append(StateCopy(sources[:first] + sources[stop:], kv_targets))
    tables = state.recurrent.tobytes(), state.window.tobytes()
    chunk.state = ChunkState(*tables, state.first_block, tuple(saves))
