import os

import pytest
from click.testing import CliRunner

from kvgrove.cli import main


@pytest.fixture
def kvgrove(monkeypatch, tmp_path):
    """Runs a command in `tmp_path`, and checks its exit status."""
    for name in [name for name in os.environ if name.startswith("KVGROVE_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, input=None, **env):
        words = [str(word) for word in words]
        result = CliRunner().invoke(main, words, input=input, env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
