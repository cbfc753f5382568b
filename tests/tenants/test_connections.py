"""What a database URL may say, and failing over between PostgreSQL's hosts."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import quote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from sqlalchemy import text

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.dialects import locate
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.errors import StoreError
from tests.postgres import PASSWORD, running
from tests.tenants.peers.gateways import Relay, gateway, until


def ask(url, query="SELECT 1"):
    async def connect():
        database = await Database.connect(url)
        try:
            async with database.reading() as session:
                return await session.scalar(text(query))
        finally:
            await database.close()

    return asyncio.run(connect())


def self_signed():
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    now = datetime.now(UTC)
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    return builder.sign(key, hashes.SHA256()).public_bytes(pem), key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@pytest.fixture(scope="module")
def second(postgres):
    """Another PostgreSQL, which also speaks TLS."""
    with running(postgres.programs) as server:
        server.serve_tls(*self_signed())
        yield server


@pytest.mark.parametrize(
    "parameters",
    [
        "connect_timeout=10",
        "keepalives=1&keepalives_idle=30&keepalives_interval=5&tcp_user_timeout=9000",
        "sslmode=require&channel_binding=require",
        "sslrootcert=system",
        "sslmode=verify-full&sslrootcert=system&channel_binding=require",
        "gssencmode=disable&target_session_attrs=read-write&require_auth=scram-sha-256",
        "ssl=true&application_name=mine",
    ],
)
def test_libpqs_parameters_connect(second, monkeypatch, parameters):
    monkeypatch.setenv("SSL_CERT_FILE", str(second.folder / "data/server.crt"))
    url = f"postgresql://kvgrove:{PASSWORD}@localhost:{second.port}/postgres?{parameters}"
    assert ask(url, "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()") is True


@pytest.mark.parametrize(
    ("host", "cause"), [("localhost", "certificate verify failed"), ("127.0.0.1", "does not match")]
)
def test_the_systems_roots_accept_no_stranger_and_no_other_name(second, monkeypatch, host, cause):
    if host != "localhost":
        monkeypatch.setenv("SSL_CERT_FILE", str(second.folder / "data/server.crt"))
    address = f"{host}:{second.port}/postgres?hostaddr=127.0.0.1"
    with pytest.raises(StoreError, match=cause):
        ask(f"postgresql://kvgrove:{PASSWORD}@{address}&sslrootcert=system")


def test_the_forms_that_the_previous_driver_took_still_connect(postgres, monkeypatch, tmp_path):
    folder = quote(str(postgres.folder), safe="")
    postgres.sql(postgres.url("postgres"), "CREATE ROLE odd LOGIN PASSWORD 'a@/?#&% b+%zz'")
    assert ask(f"postgres://odd:a%40%2F%3F%23%26%25 b+%zz@{folder}/postgres") == 1
    assert ask(f"postgresql+asyncpg://kvgrove:{PASSWORD}@{folder}:5432?database=postgres") == 1
    settings = f"{postgres.url('postgres')}&search_path=a,+b&options=-c+work_mem%3D7MB"
    assert ask(settings, "SHOW search_path") == "a, b"
    assert ask(settings, "SHOW work_mem") == "7MB"

    without_password = f"postgresql://kvgrove@/postgres?host={postgres.folder}:5432"
    with monkeypatch.context() as patch:
        patch.setenv("PGPASSWORD", PASSWORD)
        assert ask(without_password) == 1
    (tmp_path / "pgpass").touch(mode=0o600)
    (tmp_path / "pgpass").write_text(f"*:*:*:kvgrove:{PASSWORD}\n")
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "pgpass"))
    assert ask(without_password) == 1


def test_a_misspelt_parameter_is_named(postgres):
    with pytest.raises(StoreError, match='parameter "sslmod"'):
        ask(f"{postgres.url('postgres')}&sslmod=require")


def test_a_silent_first_host_is_skipped_once(postgres):
    name = postgres.sql(postgres.new_database(), "SELECT current_database()")

    async def scenario():
        async with Relay(postgres) as first, Relay(postgres) as other:
            first.silent = True
            hosts = f"127.0.0.1:{first.port},127.0.0.1:{other.port}"
            async with gateway(f"postgresql://kvgrove:{PASSWORD}@{hosts}/{name}") as one:
                await one.store.tenants.create(ROOT, "acme", {})
            assert first.connections == 1 < other.connections

    asyncio.run(scenario())


def test_a_host_that_falls_silent_is_left_and_its_revocations_arrive(postgres):
    direct = postgres.new_database()
    name = postgres.sql(direct, "SELECT current_database()")

    async def scenario():
        async with Relay(postgres) as first, Relay(postgres) as other, gateway(direct) as elsewhere:
            tenant = await elsewhere.store.tenants.create(ROOT, "acme", {})
            hosts = f"127.0.0.1:{first.port},127.0.0.1:{other.port}"
            url = f"postgresql://kvgrove:{PASSWORD}@{hosts}/{name}"
            async with gateway(url, timeout_seconds=4) as one:
                await until(lambda: one.peers.changes.listening and one.knows(tenant.api_key))
                first.silent = True
                await elsewhere.store.tenants.delete(ROOT, "acme")
                await until(lambda: not one.knows(tenant.api_key))
                assert other.connections

    asyncio.run(scenario())


@pytest.mark.parametrize("writes", [True, False])
def test_a_primary_that_turns_read_only_is_left(postgres, second, writes):
    name = f"failover_{writes}".lower()
    postgres.new_database(name)
    promoted = second.new_database(name)
    hosts = f"host={postgres.folder},{second.folder}&port=5432,{second.port}"

    async def scenario():
        async with (
            gateway(promoted) as there,
            gateway(f"postgresql://kvgrove:{PASSWORD}@/{name}?{hosts}") as one,
        ):
            tenant = await there.store.tenants.create(ROOT, "acme", {})
            assert not one.knows(tenant.api_key)
            postgres.set_read_only("on")
            if writes:
                with suppress(StoreError):  # the write that finds it out
                    await one.store.tenants.create(ROOT, "first", {})
                later = await one.store.tenants.create(ROOT, "second", {})
                await until(lambda: there.knows(later.api_key))
            await until(lambda: one.knows(tenant.api_key))
            await until(lambda: there.peers.membership.others == {one.peers.id})

    try:
        asyncio.run(scenario())
    finally:
        postgres.set_read_only("off")


def test_a_sqlite_url_is_shown_as_an_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(locate("sqlite:///data/kvgrove.db")) == f"{tmp_path}/data/kvgrove.db"
    with pytest.raises(StoreError) as caught:
        locate("sqlite://")
    example = str(caught.value).split()[-1].rstrip(".")
    assert locate(example).path == Path("/path/to/kvgrove.db")
