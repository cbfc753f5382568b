from functools import cache

import pytest

from tests.kernels.conftest import quicker_interpreter  # noqa: F401 (a fixture)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder of a model that is to run in a type."""
    from tests.gpu.gpt_oss import EXPERTS
    from tests.gpu.trial import EXPERT_MODEL, MODELS, save_model

    @cache
    def save(name, **changes):
        return save_model(tmp_path_factory.mktemp(name), *MODELS[name], **changes)

    def folder(name, dtype):
        if name != EXPERT_MODEL:
            return save(name)
        # At a near tie, 16 bits choose another expert than the reference. So there all are chosen.
        return save(name, num_experts_per_tok=2 if dtype == "float32" else EXPERTS)

    return folder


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
