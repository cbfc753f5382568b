"""What the whole suite shares. Imports are lazy: the GPU check lacks most tools."""

import importlib.util
import os
from pathlib import Path

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run the Triton tests on a CUDA GPU, or fail without one"
    )


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Threads that spin while they wait for a core would slow every worker many times over.
        os.environ["OMP_NUM_THREADS"] = "1"
    # Triton picks compiling or interpreting when it is imported, and torch may import it early.
    if not config.getoption("--gpu"):
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        return
    os.environ["TRITON_INTERPRET"] = "0"
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError(f"--gpu needs a CUDA GPU, and torch {torch.__version__} sees none.")
    if importlib.util.find_spec("triton") is None:
        raise pytest.UsageError("--gpu needs Triton, which is not installed.")
    if not hasattr(config, "workerinput"):
        from tests.gpu.results import ResultWriter

        config.pluginmanager.register(ResultWriter(config))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A folder's tests share servers and builds, so one process runs them all."""
    if hasattr(config, "workerinput"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(item.nodeid.split("::")[0].split("/")[1]))


def pytest_terminal_summary(terminalreporter, config):
    """pytest-randomly prints its seed in the header, which -q leaves out."""
    if (seed := config.getoption("randomly_seed", None)) is not None:
        terminalreporter.write_line(f"To repeat this order of tests: --randomly-seed={seed}")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama. Tests must not change it."""
    from tests.tiny import make_model

    return make_model(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def real_model():
    """The folder of the quickstart model, for tests marked `acceptance`."""
    from kvgrove.errors import StartError
    from kvgrove.models.folder.hub import locate_model

    try:
        return locate_model(REAL_MODEL)
    except StartError as error:
        pytest.skip(f"NOT CHECKED: {error}")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets, which the repository does not hold."""
    folder = Path(os.environ.get("KVGROVE_TEST_DATA") or Path(__file__).parents[2] / "shared/data")
    if not folder.is_dir():
        pytest.skip(f"NOT CHECKED: there is no {folder}. Set KVGROVE_TEST_DATA.")
    return folder


@pytest.fixture(scope="session")
def postgres():
    """A PostgreSQL of the suite's own. A test that stops it must start it again."""
    from tests.postgres import find_programs, running

    programs = find_programs()
    if programs is None:
        problem = "PostgreSQL's server is not installed (apt-get install postgresql)"
        if os.environ.get("CI"):
            pytest.fail(problem)
        pytest.skip(f"NOT CHECKED: {problem}")
    with running(programs) as server:
        yield server


@pytest.fixture(scope="module")
def ray_cluster():
    """Two Ray nodes. Until the module ends, its tests are in their network namespace."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip('NOT CHECKED: Ray is not installed (pip install ".[ray]")')
    from tests.cluster.hosting import two_nodes

    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def ray_workers(ray_cluster):
    """A deployment of the test's own."""
    with ray_cluster.deployment() as deployment:
        yield deployment


@pytest.fixture(params=["local", "ray"])
def workers(request, tmp_path):
    """Where workers run, each place in turn. Give a server its `flags`."""
    from tests.cluster.hosting import LocalWorkers

    if request.param == "ray":
        return request.getfixturevalue("ray_workers")
    return LocalWorkers(tmp_path)


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """The URL of an empty database, of each kind in turn."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'database' / 'kvgrove.db'}"
    return request.getfixturevalue("postgres").new_database()
