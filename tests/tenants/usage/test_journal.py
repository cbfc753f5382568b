import asyncio
import errno
import os
import random

import pytest

from kvgrove_tenants.usage.journal import SEGMENT_BYTES, AbandonedJournal, Journal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "usage-a.journal"


def recovered(path):
    abandoned = AbandonedJournal.claim(path)
    try:
        return abandoned.read()
    finally:
        abandoned.close()


def fill_the_disk(monkeypatch):
    """Blocks that a file has can be written, and it gets no more."""
    pwrite = os.pwrite

    def within_the_file(descriptor, data, offset):
        if offset + len(data) > os.fstat(descriptor).st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", within_the_file)


def test_it_is_private_has_its_room_and_is_claimed_by_one_once_its_writer_is_gone(path):
    journal = Journal.create(path, segments=4)
    status = path.stat()
    assert (status.st_mode & 0o777, status.st_size) == (0o600, 4 * SEGMENT_BYTES)
    assert AbandonedJournal.claim(path) is None
    journal.close(delete=False)
    first = AbandonedJournal.claim(path)
    assert AbandonedJournal.claim(path) is None
    first.close()


@pytest.mark.parametrize("seed", range(3))
def test_the_file_has_each_keys_latest_record_and_stays_its_size(path, seed):
    rng, journal, expected = random.Random(seed), Journal.create(path, segments=16), {}
    for step in range(3000):
        key = f"req_{rng.randrange(100)}"
        if rng.random() < 0.8:
            expected[key] = b"%d %b" % (step, b"x" * rng.randrange(900))
            journal.put(key, expected[key])
        else:
            expected.pop(key, None)
            journal.remove(key)
        if step % 300 == 299:
            asyncio.run(journal.maintain())
    journal.close(delete=False)
    assert sorted(recovered(path)) == sorted(expected.values())
    assert path.stat().st_size == 16 * SEGMENT_BYTES


def test_a_torn_or_changed_record_is_skipped_and_hides_no_other(path):
    journal = Journal.create(path, segments=1)
    for key, payload in [("a", b"a1"), ("b", b"b1"), ("c", b"c1"), ("a", b"a2-and-more")]:
        journal.put(key, payload)
    journal.close(delete=False)
    whole = path.read_bytes()
    end = whole.index(b"a2-and-more") + len(b"a2-and-more")
    for length in range(whole.rindex(b"\n", 0, end), end):
        path.write_bytes(whole[:length].ljust(len(whole), b"\0"))
        assert recovered(path) == [b"a1", b"b1", b"c1"]
    path.write_bytes(whole.replace(b" b b1", b" b b7"))
    assert sorted(recovered(path)) == [b"a2-and-more", b"c1"]


def test_a_removed_record_leaves_the_file(path):
    journal = Journal.create(path, segments=4)
    journal.put("gone", b"an end user")
    journal.put("kept", b"another")
    journal.remove("gone")
    asyncio.run(journal.maintain())
    assert b"an end user" not in path.read_bytes()
    journal.close(delete=False)
    assert recovered(path) == [b"another"]


def test_it_grows_while_the_disk_has_room(path):
    journal = Journal.create(path, segments=8)
    for number in range(1500):
        journal.put(f"req_{number}", b"x" * 1000)
        assert journal.has_room
        if number % 50 == 0:
            asyncio.run(journal.maintain())
    journal.close(delete=False)
    assert len(recovered(path)) == 1500


def test_on_a_full_disk_it_keeps_room_for_open_requests_and_recovers(path, monkeypatch):
    journal, keys = Journal.create(path, segments=8), []
    fill_the_disk(monkeypatch)

    def put():
        keys.append(f"req_{len(keys)}")
        journal.put(keys[-1], b"x" * 1000)

    while journal.has_room:
        put()
    asyncio.run(journal.maintain())
    admitted = len(keys)
    while journal.error is None:
        put()
    assert len(keys) - admitted > 100
    assert [journal.holds(key) for key in keys[-2:]] == [True, False]

    for key in keys[:-1]:
        journal.remove(key)
    asyncio.run(journal.maintain())
    assert (journal.error, journal.has_room, journal.holds(keys[-1])) == (None, True, True)
    journal.close(delete=False)
    assert len(recovered(path)) == 1
