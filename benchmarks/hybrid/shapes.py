"""A real model's pages and state, from its config.json alone."""

from pathlib import Path

from benchmarks.hybrid.sessions import STEP_TOKENS
from kvgrove.kernels.page_layout import PageLayout
from kvgrove.models.config import read_config_file
from kvgrove.planning.costs import Costs
from kvgrove.planning.gpus import GPUS
from kvgrove.settings import Settings
from kvgrove.simulation.traces.server import ModelState, Server


def layout_of(config: Path, max_model_len: int | None = None) -> PageLayout:
    """With 16-bit KV. It is the same on any GPU."""
    settings = Settings(max_model_len=max_model_len)
    return Costs(read_config_file(config), settings, next(iter(GPUS.values()))).layout


def server_of(layout: PageLayout) -> Server:
    size = layout.state_size(STEP_TOKENS)
    return Server(
        max_num_batched_tokens=STEP_TOKENS,
        max_session_wait_seconds=Settings().max_session_wait_seconds,
        page_bytes=layout.page_bytes,
        state=size and ModelState.of(size),
    )
