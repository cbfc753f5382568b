import asyncio
import base64
import stat

import pytest

from kvgrove_tenants.crypto.master_key import find_vault, unlock
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.errors import StoreError

KEY = bytes(range(224, 256))


def start(url, given, file):
    async def run():
        database = await Database.connect(url)
        try:
            return await unlock(database, given, file)
        finally:
            await database.close()

    return asyncio.run(run())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_first_start_makes_a_private_file_whose_text_also_serves_as_the_variable(
    database_url, tmp_path
):
    file = tmp_path / "new" / "master.key"
    made = start(database_url, None, file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert start(database_url, None, file).fingerprint == made.fingerprint
    assert start(database_url, file.read_text(), tmp_path / "none").fingerprint == made.fingerprint


def test_a_wrong_or_missing_key_stops_the_start_and_changes_nothing(database_url, tmp_path):
    start(database_url, KEY.hex(), tmp_path / "master.key")
    (tmp_path / "other.key").write_text("ab" * 32)
    (tmp_path / "empty.key").touch()
    (tmp_path / "link.key").symlink_to("unmounted/master.key")
    before = contents(tmp_path)
    for given, file, cause in [
        (None, "master.key", "is missing: KVGROVE_MASTER_KEY is not set"),
        (None, "folder/master.key", "is missing"),
        (None, "other.key", r"other\.key is not the one"),
        ("cd" * 32, "master.key", "KVGROVE_MASTER_KEY is not the one"),
        ("a passphrase", "master.key", "32 random bytes"),
        (KEY.hex()[:-2], "master.key", "62 characters"),
        (None, "empty.key", "0 characters"),
        (None, "link.key", "Cannot read the master key"),
    ]:
        with pytest.raises(StoreError, match=cause) as caught:
            start(database_url, given, tmp_path / file)
        assert not given or given not in str(caught.value)
        assert contents(tmp_path) == before
    assert start(database_url, KEY.hex(), tmp_path / "other.key")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        f"{KEY.hex()}\r\n",
        f"\n {KEY.hex().upper()}\u00a0\n\n",
        base64.b64encode(KEY).decode() + "\r\n",
        base64.urlsafe_b64encode(KEY).decode().rstrip("="),
    ],
)
def test_a_key_file_reads_alike_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "key").write_bytes(text.encode(encoding))
    assert find_vault("db", None, None, tmp_path / "key").fingerprint == Vault(KEY).fingerprint


def test_a_derived_key_belongs_to_one_data_key_and_one_purpose():
    vault = Vault(KEY)
    first, second = vault.new_data_key("a"), vault.new_data_key("a")
    assert vault.derive("a", first, "x") == Vault(KEY).derive("a", first, "x")
    assert len({vault.derive("a", key, use) for key in (first, second) for use in "xy"}) == 4


def test_a_data_key_opens_only_whole_for_its_tenant_and_master_key():
    wrapped = Vault(KEY).new_data_key("a")
    for key, tenant_id, data in [(KEY, "b", wrapped), (bytes(32), "a", wrapped), (KEY, "a", b"")]:
        with pytest.raises(StoreError, match="damaged, or was made with another master key"):
            Vault(key).derive(tenant_id, data, "x")


def test_what_is_stored_today_opens_in_every_later_release():
    vault = Vault(KEY)
    wrapped = bytes.fromhex(
        "dd6a6d169f95a7ad6f286d40486ede894c4d038fb4f24d72bf7dc87ad4ef62af8b52aec02ebc1424"
    )
    assert vault.fingerprint == "2acf4d8ed68a84c86025f1fedf1fa1f4"
    assert vault.derive("a", wrapped, "x")[:16].hex() == "f35dd0ca3af845602b08c62c1802ceab"
