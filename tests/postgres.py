"""A real PostgreSQL in a temporary folder, reached only through a private Unix socket."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PASSWORD = "secret-of-the-test-database"
_USER = "kvgrove"
_USUAL_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "usr/local/pgsql/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "opt/conda/bin",
)


def find_programs():
    """The folder of the server's programs, or None."""
    folders = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    folders.append(Path(sys.base_prefix, "bin"))
    for pattern in _USUAL_FOLDERS:
        folders += sorted(Path("/").glob(pattern), reverse=True)
    return next((folder for folder in folders if (folder / "postgres").is_file()), None)


class Postgres:
    def __init__(self, programs, folder):
        self.programs = programs
        self._folder = folder
        self._names = (f"test_{number}" for number in itertools.count())
        self._process = None
        self._account = {"cwd": folder}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._account |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = "-D data --auth=password --pwfile=password -E UTF8 --no-locale --no-sync"
        self.run("initdb", "-U", _USER, *options.split(), **self._account)

    def run(self, program, *arguments, **options):
        command = [self.programs / program, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def url(self, name):
        return f"postgresql://{_USER}:{PASSWORD}@/{name}?host={self._folder}&port=5432"

    def new_database(self):
        """Create an empty database and return its URL."""
        name = next(self._names)
        self.run("psql", "-X", "-c", f"CREATE DATABASE {name}", self.url("postgres"))
        return self.url(name)

    def start(self):
        """Does nothing if it runs."""
        if self._process:
            return
        command = [self.programs / "postgres", "-D", "data", "-k", self._folder, "-p", "5432"]
        log = self._folder / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [*command, "-h", "", "-F"], stdout=output, stderr=output, **self._account
            )
        probe = [self.programs / "pg_isready", "-q", "-d", self.url("postgres")]
        while subprocess.run(probe).returncode:
            assert self._process.poll() is None, log.read_text()
            time.sleep(0.02)

    def stop(self):
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait()
            self._process = None

    @contextmanager
    def stopped(self):
        """An outage in which connections are closed and refused."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """An outage in which connections stay open and nothing answers."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        # Until the signal takes effect, it can start a back end that would go on answering.
        while server.status() != psutil.STATUS_STOPPED:
            time.sleep(0.005)
        processes = [*server.children(), server]
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def running(programs):
    # Not under pytest's folder, which another user cannot enter and is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="kvgrove-pg-") as folder:
        server = Postgres(programs, Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()
