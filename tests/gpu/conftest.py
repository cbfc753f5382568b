from functools import cache

import pytest

from tests.kernels.conftest import quicker_interpreter  # noqa: F401 (a fixture)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    from tests.gpu.trial import MODELS, save_model

    return cache(lambda name: save_model(tmp_path_factory.mktemp(name), *MODELS[name]))


def pytest_terminal_summary(terminalreporter):
    """The benchmarks' lines come last, where a cut log keeps them."""
    lines = [
        line
        for outcome in ("passed", "failed")
        for report in terminalreporter.getreports(outcome)
        for name, line in getattr(report, "user_properties", ())
        if name == "speed"
    ]
    if lines:
        terminalreporter.section("speed")
        for line in lines:
            terminalreporter.line(line)
