"""`kvgrove serve` as a process. A start costs seconds, so each test follows one through."""

import asyncio
import json
import os
import shlex
import signal
import socket
import sqlite3
import stat
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress

import httpx
import psutil
import pytest
from sqlalchemy import text

from kvgrove.models.folder.identity import CheckpointHash
from kvgrove.server.listener import listen, local_url
from kvgrove_tenants.db.database import Database
from tests.models.mock_hub import REPO, mock_hub
from tests.postgres import PASSWORD
from tests.serving import PATIENCE_SECONDS, launch, serve, wait_until

SMALL = ("--device", "cpu", "--kv-cache-tokens", "8K", "--served-model-name", "tiny")
NO_ADMIN_KEY = {"KVGROVE_ADMIN_KEY": ""}


def status(server, path):
    return httpx.get(server.url + path, timeout=PATIENCE_SECONDS).status_code


def worker_of(server):
    [worker] = psutil.Process(server.process.pid).children()
    return worker


def exit_status(server):
    code = server.process.wait(PATIENCE_SECONDS)
    assert "Traceback" not in server.log()
    return code


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def completion(server, key):
    body = {"model": "tiny", "prompt": "a", "max_tokens": 8, "ignore_eos": True}
    return httpx.stream(
        "POST",
        f"{server.url}/v1/completions",
        json=body | {"stream": True, "stream_options": {"include_usage": True}},
        headers={"Authorization": f"Bearer {key}"},
        timeout=PATIENCE_SECONDS,
    )


def billed_output_tokens(data):
    with closing(sqlite3.connect(data / "kvgrove.db")) as database:
        rows = database.execute("SELECT output_tokens FROM usage_requests ORDER BY position")
        return [tokens for (tokens,) in rows]


@contextmanager
def held_stream(server, key):
    """The events of an admitted request, with the worker paused so that it stays open."""
    worker = worker_of(server)
    worker.suspend()
    try:
        with completion(server, key) as reply:
            assert reply.status_code == 200
            yield (json.loads(line[6:]) for line in reply.iter_lines() if line[:7] == "data: {")
    finally:
        with suppress(psutil.NoSuchProcess):
            worker.resume()


@contextmanager
def unfinished_upload(server, key):
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {key}\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as client:
        client.sendall(f"{head}Content-Length: 100\r\n\r\n{{".encode())
        yield


def test_first_start_then_drain_then_second_start(tiny_model, tmp_path):
    data = tmp_path / "data 100%? é"
    flags = (*SMALL, "gpt-*", "--data-dir", data)

    with launch(tiny_model, tmp_path, *flags, "--max-model-len", "1M", env=NO_ADMIN_KEY) as failed:
        assert exit_status(failed) == 1
        assert "--max-model-len" in failed.log()
        assert f"Made the master key {data / 'master.key'}. Keep a copy" in failed.log()

    # The failed start made no keys, so this one shows them.
    with serve(tiny_model, tmp_path, *flags, env=NO_ADMIN_KEY) as server:
        _, url, _, authorization, _, content_type, _, body = shlex.split(
            server.wait_for_log(r"curl .*")[0]
        )
        headers = dict(header.split(": ") for header in (authorization, content_type))
        reply = httpx.post(url, headers=headers, content=body, timeout=PATIENCE_SECONDS)
        assert reply.json()["usage"]["completion_tokens"] > 0
        assert reply.json()["system_fingerprint"] == CheckpointHash(tiny_model).result()
        key = server.new_tenant()

        assert stat.S_IMODE(data.stat().st_mode) == 0o700
        assert {stat.S_IMODE(file.stat().st_mode) for file in data.iterdir()} == {0o600}
        assert (data / "kvgrove.db").stat().st_size > 0

        worker = worker_of(server)
        if psutil.LINUX:
            assert any("libtorch" in region.path for region in worker.memory_maps())
            assert not any("libtorch" in region.path for region in worker.parent().memory_maps())

        with held_stream(server, key) as events:
            os.killpg(server.process.pid, signal.SIGINT)
            server.wait_for_log("Stopping")
            assert (status(server, "/live"), status(server, "/health")) == (200, 503)
            with completion(server, key) as refused:
                assert refused.status_code == 503
            worker.resume()
            assert list(events)[-1]["usage"]["completion_tokens"] == 8
        assert exit_status(server) == 0
        assert has_ended(worker)
    assert billed_output_tokens(data) == [reply.json()["usage"]["completion_tokens"], 8]

    files = {file: file.read_bytes() for file in data.iterdir()}
    with launch(tiny_model, tmp_path, *flags, env={"KVGROVE_MASTER_KEY": "ab" * 32}) as refused:
        assert exit_status(refused) == 1
        assert "Error: The master key in KVGROVE_MASTER_KEY is not the one" in refused.log()
    assert {file: file.read_bytes() for file in data.iterdir()} == files

    port = server.url.rpartition(":")[2]
    flags += ("--port", port, "--drain-seconds", "0.2")
    with launch(tiny_model, tmp_path, *flags, env=NO_ADMIN_KEY) as again:
        again.wait_until_healthy()
        assert "key:" not in again.log()
        assert "master key" not in again.log()
        with unfinished_upload(again, key), held_stream(again, key) as events:
            again.process.terminate()
            assert "error" in list(events)[-1]
            assert exit_status(again) == 0
    assert len(billed_output_tokens(data)) == 3


@contextmanager
def another_start_migrating(url):
    with asyncio.Runner() as runner:
        held = AsyncExitStack()
        database = runner.run(Database.connect(url))
        held.push_async_callback(database.close)
        try:
            session = runner.run(held.enter_async_context(database.writing()))
            runner.run(session.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0")))
            yield
        finally:
            runner.run(held.aclose())


def test_a_server_on_postgresql_is_live_while_it_waits_to_migrate(tiny_model, tmp_path, postgres):
    url = postgres.new_database()
    env = {"KVGROVE_DATABASE_URL": url, "KVGROVE_MASTER_KEY": "ab" * 32}
    with ExitStack() as servers:
        with another_start_migrating(url):
            server, impatient = (
                servers.enter_context(launch(tiny_model, tmp_path, *SMALL, env=env))
                for _ in range(2)
            )
            for each in (server, impatient):
                each.wait_until_listening()
                assert (status(each, "/live"), status(each, "/health")) == (200, 503)
            impatient.process.terminate()
            assert exit_status(impatient) == 0
        server.wait_until_healthy()
        with completion(server, server.new_tenant()) as reply:
            assert b"[DONE]" in reply.read()
        assert not env.keys() & worker_of(server).environ().keys()
        server.process.terminate()
        assert exit_status(server) == 0
    assert PASSWORD not in server.log()
    assert postgres.run("psql", "-XAtc", "SELECT output_tokens FROM usage_requests", url) == "8\n"
    assert not (tmp_path / "data" / "master.key").exists()


def test_a_second_signal_exits_at_once_and_the_worker_follows(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path, *SMALL, "--drain-seconds", "3600") as server:
        worker = worker_of(server)
        with held_stream(server, server.new_tenant()):
            server.process.terminate()
            server.wait_for_log("Stopping")
            server.process.terminate()
            assert exit_status(server) == 128 + signal.SIGTERM
        wait_until(lambda: has_ended(worker), "the worker to exit")


def test_a_request_waits_for_a_killed_worker_and_a_stopped_one_ends_with_its_gateway(
    tiny_model, tmp_path
):
    with serve(tiny_model, tmp_path, *SMALL) as server:
        with held_stream(server, server.new_tenant()) as events:
            worker_of(server).kill()
            assert list(events)[-1]["usage"]["completion_tokens"] == 8
        assert "Replica shared-0: The worker was killed (SIGKILL)" in server.log()
        assert status(server, "/health") == 200
        wait_until(lambda: billed_output_tokens(tmp_path / "data") == [8], "the one usage row")
        worker = worker_of(server)
        worker.suspend()
        server.process.kill()
        wait_until(lambda: has_ended(worker), "the worker to exit")


def test_probes_answer_during_a_download_and_a_signal_ends_it(tiny_model, tmp_path):
    with mock_hub({file.name: file.read_bytes() for file in tiny_model.iterdir()}) as hub:
        hub.stalled_file = "model.safetensors"
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }
        with launch(REPO, tmp_path, env=env) as server:
            server.wait_until_listening()
            server.wait_for_log("Downloading")
            wait_until(lambda: hub.stalled_file in hub.downloads, "the weights to be asked for")
            assert (status(server, "/live"), status(server, "/health")) == (200, 503)
            worker = worker_of(server)
            server.process.terminate()
            assert exit_status(server) == 0
            assert has_ended(worker)


def test_the_worker_does_not_survive_kill_9(tiny_model, tmp_path):
    with launch(tiny_model, tmp_path) as server:
        [worker] = wait_until(psutil.Process(server.process.pid).children, "the worker")
        server.process.kill()
        wait_until(lambda: has_ended(worker), "the worker to exit")
        assert "Traceback" not in server.log()


def test_a_taken_port_is_refused_before_any_loading(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with launch(tmp_path, tmp_path, "--port", port) as server:
            assert exit_status(server) == 1
    assert server.log().startswith(f"Error: Cannot listen on 127.0.0.1, port {port}: the port is")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "a..b"], "--host must be an address"),
        (["--data-dir", "damaged/kvgrove.db"], "it is a file. Choose another --data-dir"),
        (["--data-dir", "damaged/kvgrove.db/below"], "Choose another --data-dir"),
        (["--data-dir", "damaged"], "not a database"),
        (["--chat-template", "{% for %}"], "template"),
    ],
)
def test_an_operators_mistake_gets_a_message(tiny_model, tmp_path, flags, message):
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "kvgrove.db").write_text("This is no SQLite file. " * 100)
    with launch(tiny_model, tmp_path, *flags) as server:
        assert exit_status(server) == 1
    assert message in server.log().partition("Error: ")[2]


def test_a_malformed_master_key_creates_no_database(tmp_path):
    with launch(tmp_path, tmp_path, env={"KVGROVE_MASTER_KEY": "hunter2"}) as server:
        assert exit_status(server) == 1
    assert "Error: KVGROVE_MASTER_KEY does not hold a master key" in server.log()
    assert not list(tmp_path.glob("data/*"))


def test_a_missing_model_folder_gets_a_message(tmp_path):
    with launch(tmp_path / "absent", tmp_path) as server:
        assert exit_status(server) == 1
    assert f"Error: The model folder {tmp_path / 'absent'} does not exist." in server.log()


def test_localhost_listens_on_ipv4():
    with listen("localhost", 0) as listener:
        assert local_url(listener) == f"http://127.0.0.1:{listener.getsockname()[1]}"
