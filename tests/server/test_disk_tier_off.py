"""What a start without the disk tier does with the files of a run that had one."""

import subprocess
import sys

from kvgrove.system.cache_folders import lock_folder
from tests.serving import serve

TENANT_FOLDER = "0123456789abcdef" * 2


def test_old_files_are_erased_unless_another_server_uses_them(tiny_model, tmp_path):
    stopped, running = (tmp_path / "data" / "cache" / name for name in ("stopped", "running"))
    lock_folder(running)
    code = "import sys, pathlib, kvgrove.system.cache_folders as folders\n"
    code += "folders.lock_folder(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, stopped], check=True)
    for replica in (stopped, running):
        (replica / TENANT_FOLDER).mkdir()
        (replica / TENANT_FOLDER / ("f" * 32)).write_bytes(b"pages")
    (stopped / "notes.txt").write_text("The operator's own.")

    with serve(tiny_model, tmp_path, "--kv-cache-tokens", "8K"):
        assert {path.name for path in stopped.iterdir()} == {"kvgrove.lock", "notes.txt"}
        assert (running / TENANT_FOLDER / ("f" * 32)).exists()
