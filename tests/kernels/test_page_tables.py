"""A store keeps page tables from step to step, and is told only of whole ones."""

from itertools import count, pairwise
from random import Random

import msgspec
import numpy as np
import pytest
import torch

from kvgrove.engine.plan import Chunk, Plan, page_table
from kvgrove.kernels import page_tables
from kvgrove.kernels.page_tables import ListedTables, TableStore
from kvgrove.worker.plan_link import PlanLink, ShortPlan

CPU = torch.device("cpu")
WIDTH = 12


def steps(seed):
    """Tables by sequence id. They grow, shrink, change anywhere, begin alike and sit steps out."""
    rng, ids, tables = Random(seed), count(), {}
    for _ in range(300):
        if len(tables) > 9:
            del tables[rng.choice(list(tables))]
        for sequence_id in rng.sample([*tables, next(ids)], min(len(tables) + 1, 2)):
            model = rng.choice([tables.get(sequence_id, b""), *tables.values()])
            tail = rng.choices([1, 256, 7], [6, 2, 1], k=rng.randint(1, 3))
            table = model[: 4 * rng.randint(0, WIDTH)] + page_table(tail)
            tables[sequence_id] = table[: 4 * WIDTH]
        yield dict(rng.sample(list(tables.items()), rng.randint(1, min(len(tables), 6))))


def pages_of(table):
    return np.frombuffer(table, np.int32).tolist()


def test_host_and_device_have_each_steps_tables():
    store = TableStore(6, WIDTH, CPU)
    for index, step in enumerate(steps(0)):
        tables = store.update(list(step), list(step.values()))
        copies = [tables.by_sequence]
        if index % 3:
            store.upload()
            copies.append(store.on_device[:-1].view(6, WIDTH).numpy()[tables.rows])
        for copy in copies:
            for row, pages in zip(copy, map(pages_of, step.values()), strict=True):
                assert row[: len(pages)].tolist() == pages


def test_stored_tables_find_the_prefixes_that_listed_ones_do():
    store, rng = TableStore(6, WIDTH, CPU), Random(1)
    for step in steps(1):
        stored = store.update(list(step), list(step.values()))
        pasts = [pages_of(table) if rng.random() < 0.8 else [] for table in step.values()]
        listed = ListedTables(np.pad(stored.by_sequence, ((0, 0), (0, 1))))
        totals = []
        for tables in (stored, listed):
            order, common_pages = tables.sort_by_prefix(np.array([len(past) for past in pasts]))
            assert sorted(order) == list(range(len(step)))
            for (first, second), pages in zip(pairwise(order), common_pages, strict=True):
                assert pasts[first][:pages] == pasts[second][:pages]
                assert pages <= len(pasts[first])
            totals.append(common_pages.sum())
        assert totals[0] == totals[1]


def test_only_changed_entries_are_uploaded(monkeypatch):
    words, upload = [], page_tables.upload
    monkeypatch.setattr(page_tables, "upload", lambda x, to: words.append(x.size) or upload(x, to))
    store, long, short = TableStore(2, 8192, CPU), page_table(range(8000)), page_table([8100])
    for tables in ([long, short], [long, short], [long + page_table([8101]), short]):
        store.update([5, 6], tables)
        store.upload()
    assert words == [3 * 8001, 3]  # a page goes with its 64-bit index


@pytest.mark.parametrize(
    ("ids", "message"), [([1, 2, 3], "3 sequences have 2"), ([1, 2, 1], "two page tables")]
)
def test_tables_that_cannot_be_stored_are_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        TableStore(2, 4, CPU).update(ids, [page_table([page]) for page in range(3)])


def plan_of(step):
    return Plan([], [Chunk(key, 0, [1], table, True) for key, table in step.items()])


def sent(plans):
    """Each plan's message, and what another rank makes of it."""
    leader, follower = PlanLink(), PlanLink()
    messages = [msgspec.msgpack.encode(leader.shorten(plan)) for plan in plans]
    decoded = (msgspec.msgpack.decode(each, type=ShortPlan) for each in messages)
    return messages, list(map(follower.complete, decoded))


def test_other_ranks_get_equal_plans():
    _, received = sent(map(plan_of, steps(2)))
    assert received == list(map(plan_of, steps(2)))


def test_other_ranks_are_sent_only_new_pages():
    table = page_table(range(8000))
    messages, received = sent(plan_of({1: each}) for each in (table, table, table + table[:4]))
    assert max(map(len, messages[1:])) < 200
    assert received[1].chunks[0].page_table is received[0].chunks[0].page_table
