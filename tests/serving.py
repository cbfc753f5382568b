"""Runs the real `kvgrove serve` in a subprocess, on a free loopback port."""

import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import httpx

ADMIN_KEY = "admin-key-for-the-test-suite"
PATIENCE_SECONDS = 240


def wait_until(condition, what):
    """Poll until `condition()` is truthy and return its value."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    admin_key: str
    url: str = ""

    def log(self):
        """Everything that the gateway and its worker have printed so far."""
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.log())
            assert match or running, f"the server exited before {pattern!r}:\n{self.log()}"
            return match

        return wait_until(found, f"{pattern!r} in the log")

    def wait_until_listening(self):
        self.url = self.wait_for_log(r"Listening on (http://\S+)\n")[1]

    def wait_until_healthy(self):
        self.wait_until_listening()
        self.wait_for_log(r"Ready at ")
        assert httpx.get(f"{self.url}/health", timeout=PATIENCE_SECONDS).status_code == 200

    def new_tenant(self, name=None, **fields):
        """Create a tenant and return its API key."""
        with self.admin_client() as admin:
            name = name or f"tenant-{secrets.token_hex(4)}"
            reply = admin.post("tenants", json={"name": name, **fields})
        assert reply.status_code == 201, reply.text
        return reply.json()["api_key"]

    def restore(self, keep=()):
        """Make a shared server as good as new: idle, with an empty pool and its first settings.

        Warmups, tenants, plans and admin keys are deleted, except those at the paths in `keep`.
        Counters, usage and the audit log go on.
        """
        with self.admin_client() as admin:

            def get(path):
                return admin.get(path).raise_for_status().json()

            def idle_cache():
                cache = get("cache")
                return None if cache["running_sequences"] or cache["waiting_sequences"] else cache

            for kind in ("warmup", "tenants", "plans", "keys"):
                listed = {"has_more": True}
                while listed.get("has_more"):
                    listed = get(kind)
                    for each in listed["data"]:
                        if (path := f"{kind}/{quote(each['name'])}") not in keep:
                            admin.delete(path).raise_for_status()
            cache = wait_until(idle_cache, "the requests of earlier tests")
            if "rest" in cache["sources"].values():
                admin.post("cache/revert", json={"version": 0}).raise_for_status()
            if cache["cached_tokens"]:
                admin.delete("cache").raise_for_status()

    def admin_client(self):
        """Its paths are those below /admin."""
        return httpx.Client(
            base_url=f"{self.url}/admin",
            headers={"Authorization": f"Bearer {self.admin_key}"},
            timeout=PATIENCE_SECONDS,
            verify=False,  # it is plain HTTP, and loading certificates takes longer than a call
        )


@contextmanager
def launch(model, tmp_path, *flags, env=None):
    """Start a server without waiting for it. Servers given one `tmp_path` share their data.

    `flags` override the port and data folder, and `env={"KVGROVE_ADMIN_KEY": ""}` unsets the key.
    """
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("KVGROVE_")}
    inherited.pop("PYTHONUNBUFFERED", None)
    # Work in the background, and eviction by sessions' pauses, would make counts depend on timing.
    own = {"KVGROVE_ADMIN_KEY": ADMIN_KEY, "KVGROVE_ENABLE_HISTORY_PREFILL": "false"}
    own["KVGROVE_MAX_SESSION_WAIT_SECONDS"] = "0"
    environment = {**inherited, **own, **(env or {})}
    command = [sys.executable, "-m", "kvgrove", "serve", model]
    command += ["--port", 0, "--data-dir", tmp_path / "data", *flags]
    log_path = tmp_path / f"server-{secrets.token_hex(4)}.log"
    with log_path.open("ab") as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        yield Server(process, log_path, environment["KVGROVE_ADMIN_KEY"])
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextmanager
def serve(model_folder, tmp_path, *flags, env=None):
    """Start a server and wait until /health is 200. Its model's name is `str(model_folder)`."""
    with launch(model_folder, tmp_path, *flags, env=env) as server:
        server.wait_until_healthy()
        server.admin_key = server.admin_key or server.wait_for_log(r"Admin key: +(\S+)\n")[1]
        yield server
