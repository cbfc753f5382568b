import asyncio
import csv
import io
import random
from collections import defaultdict
from datetime import date
from fractions import Fraction

import pytest
from msgspec import Struct

from kvgrove_tenants.usage.money import amount_text
from kvgrove_tenants.usage.reports import ReportTooLarge
from kvgrove_tenants.usage.spreadsheet import as_csv
from tests.tenants.usage.entries import DAY_SECONDS, NOW, entry, opened, report, rows, store


def test_rows_keep_their_price_and_show_what_the_cache_saved(database_url):
    async def scenario():
        async with opened(database_url) as ledger:
            cancelled = entry(outcome="cancelled", computed_tokens=10, output_tokens=0)
            await store(ledger, [entry(cached_input_price=3 * (1 - 0.9)), cancelled])
            await store(ledger, [entry(input_price=6.0)])
            return await rows(ledger), await report(ledger, "outcome")

    exported, summed = asyncio.run(scenario())
    money = [(r.input_price, r.cached_input_price, r.cost, r.cache_savings) for r in exported]
    assert money == [
        ("3", "0.3", "0.000243", "0.000162"),
        ("3", "0.3", "0.000048", "0.000162"),
        ("6", "0.3", "0.000363", "0.000342"),
    ]
    assert exported[0].ended_at.timestamp() == NOW
    assert [(row.outcome, row.cost) for row in summed.data] == [
        ("cancelled", "0.000048"),
        ("completed", "0.000606"),
    ]
    assert (summed.total.cost, summed.total.cache_savings) == ("0.000654", "0.000666")


def test_every_group_equals_the_exact_sum_of_its_entries(database_url):
    rng = random.Random(0)
    prices = ["0.1", "0.000000007", "999999.999999999", "0"]
    entries, expected = [], defaultdict(Fraction)
    for _ in range(700):
        tenant, key, days, price = (rng.choice(x) for x in ("ab", "xy", range(3), prices))
        tokens = rng.randrange(10**9)
        fields = dict.fromkeys(("input_price", "cached_input_price", "output_price"), float(price))
        fields |= {"tenant_id": tenant, "key_id": key, "ended_at": NOW + days * DAY_SECONDS}
        entries.append(entry(output_tokens=tokens, **fields))
        expected[tenant, key, date(2031, 3, 15 + days)] += (100 + tokens) * Fraction(price) / 10**6

    async def scenario():
        async with opened(database_url) as ledger:
            await store(ledger, entries)
            whole = await report(ledger, "day", "key", "tenant")
            costs = [((r.tenant_id, r.key_id, r.day), Fraction(r.cost)) for r in whole.data]
            assert costs == sorted(expected.items())
            assert Fraction(whole.total.cost) == sum(expected.values())

            day = date(2031, 3, 16)
            narrow = await report(ledger, "day", start=day, end=day, tenant_id="a")
            assert Fraction(narrow.total.cost) == expected["a", "x", day] + expected["a", "y", day]
            nothing = await report(ledger, "day", tenant_id="c")
            assert (nothing.data, nothing.total.requests, nothing.total.cost) == ([], 0, "0")
            with pytest.raises(ReportTooLarge, match="more than 5 rows"):
                await report(ledger, "tenant", "day", most_rows=5)

    asyncio.run(scenario())


def test_amounts_are_plain_decimals():
    amounts = [0, 1, -(10**14), 10**17]
    assert [*map(amount_text, amounts)] == ["0", "0.000000000000001", "-0.1", "100"]


class Cell(Struct):
    text: str


def through_csv(text):
    _, (cell,) = csv.reader(io.StringIO(as_csv(["text"], [Cell(text)]).decode(), newline=""))
    return cell


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "\uff1d1"])
def test_a_formula_stays_text_in_csv(text):
    assert through_csv(text) == f"'{text}"


@pytest.mark.parametrize("text", ["-0.25", "0.000243", 'a,"b";=c', "Åsa 株", "a\r\nb", ""])
def test_other_text_passes_through_csv_unchanged(text):
    assert through_csv(text) == text
