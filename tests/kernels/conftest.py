import importlib.util
from dataclasses import replace

import pytest


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter works out overflow checks that, outside debug mode, it then drops."""
    if importlib.util.find_spec("triton") is not None:
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = replace(builder.options, sanitize_overflow=False)
