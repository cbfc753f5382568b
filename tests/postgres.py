"""A real PostgreSQL in a temporary folder, reached through a private Unix socket."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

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
        self.folder = folder
        self._names = (f"test_{number}" for number in itertools.count())
        self.port = 5432
        self._listening = ["-h", ""]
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
        return f"postgresql://{_USER}:{PASSWORD}@/{name}?host={self.folder}&port={self.port}"

    def new_database(self, name=None):
        """Create an empty database and return its URL."""
        name = name or next(self._names)
        self.run("psql", "-X", "-c", f"CREATE DATABASE {name}", self.url("postgres"))
        return self.url(name)

    def sql(self, url, statement):
        return self.run("psql", "-XAtc", statement, url).strip()

    def set_read_only(self, value):
        """Sessions that are open turn read-only too, as on a primary that a failover fences."""
        url = self.url("postgres")
        self.sql(url, f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        self.sql(url, "SELECT pg_reload_conf()")
        while self.sql(url, "SHOW default_transaction_read_only") != value:
            time.sleep(0.02)

    @contextmanager
    def behind_pgbouncer(self):
        """A PgBouncer in transaction mode. Yields what turns a database's URL into its own."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if program is None:
            problem = "PgBouncer is not installed (apt-get install pgbouncer)"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"NOT CHECKED: {problem}")
        (self.folder / "users").write_text(f'"{_USER}" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={self.folder} port=5432\n"
            f"[pgbouncer]\nunix_socket_dir = {self.folder}\nlisten_port = 6432\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
            "auth_type = plain\nauth_file = users\n"
        )
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], **self._account) as process:
            try:
                while not (self.folder / ".s.PGSQL.6432").exists():
                    assert process.poll() is None
                    time.sleep(0.02)
                yield lambda url: url.replace("port=5432", "port=6432")
            finally:
                process.terminate()

    def serve_tls(self, certificate, key):
        """Restart, and also listen on a free loopback port, for TLS and SCRAM alone."""
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._listening = ["-h", "127.0.0.1", "-l"]
        data = self.folder / "data"
        (data / "pg_hba.conf").write_text(
            "local all all password\nhostssl all all 127.0.0.1/32 scram-sha-256\n"
        )
        for path, content in ((data / "server.crt", certificate), (data / "server.key", key)):
            path.write_bytes(content)
            path.chmod(0o600)
            os.chown(path, data.stat().st_uid, data.stat().st_gid)
        self.start()

    def start(self):
        """Does nothing if it runs."""
        if self._process:
            return
        command = [self.programs / "postgres", "-D", "data", "-k", self.folder]
        log = self.folder / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [*command, "-p", str(self.port), *self._listening, "-F"],
                stdout=output,
                stderr=output,
                **self._account,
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
