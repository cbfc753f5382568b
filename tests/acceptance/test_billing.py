"""Three gateways are killed, lose their database and run out of disk, all under traffic.

Afterwards the usage rows must be what the clients received, and no budget may have been passed.
"""

import os
import random
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import pytest

from tests.acceptance import billing
from tests.acceptance.billing import Payer, Traffic
from tests.acceptance.chaos import filled, patiently, small_disk
from tests.api.calls import bearer
from tests.serving import ADMIN_KEY, PATIENCE_SECONDS, launch

pytestmark = pytest.mark.acceptance

ROUNDS = int(os.environ.get("KVGROVE_TEST_FAULT_ROUNDS", "100"))
BUDGET_TOKENS = 600
FLAGS = ("--served-model-name", "tiny", "--dtype", "float32", "--kv-cache-tokens", 32768)
PATHS = [str(Path(__file__).with_name("paced_site")), os.getenv("PYTHONPATH")]
ENV = {
    "KVGROVE_MASTER_KEY": "ab" * 32,
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, PATHS)),
}
FAULTS = [
    {"kill"},
    {"outage"},
    {"full disk"},
    {"kill", "outage"},
    {"kill", "full disk"},
    {"kill", "outage", "full disk"},
]


class Gateway:
    """One data folder, in which servers follow each other."""

    def __init__(self, model, folder, disk, flags):
        folder.mkdir()
        self.folder, self.disk = folder, disk
        self._arguments = (model, folder, *FLAGS, "--data-dir", disk / "data", *flags)
        self._stack = ExitStack()

    def launch(self):
        self.stop()
        self.server = self._stack.enter_context(launch(*self._arguments, env=ENV))

    def start(self):
        self.launch()
        self.server.wait_until_healthy()

    def stop(self):
        self._stack.close()

    def admin(self):
        options = {"headers": bearer(ADMIN_KEY), "timeout": PATIENCE_SECONDS}
        return httpx.Client(base_url=self.server.url, **options)


def budgeted_payer(gateway, number):
    """The budget is in turn the tenant's, a key's and an end user's."""
    name, quota = f"budgeted-{number}", {"monthly_token_budget": BUDGET_TOKENS}
    fields = [quota, {}, {"end_user_quota": quota}][number % 3]
    api_key = gateway.server.new_tenant(name, **fields)
    if not fields:
        with gateway.admin() as admin:
            reply = admin.post(f"/admin/tenants/{name}/keys", json={"quota": quota})
        api_key = reply.json()["api_key"]
    return Payer(name, api_key, BUDGET_TOKENS)


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, timeout=PATIENCE_SECONDS)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture(params=["postgresql", "sqlite"])
def site(request, tiny_model, tmp_path):
    """The gateways, the ways in which their database can fail, and the number of rounds."""
    with ExitStack() as stack:
        # With SQLite, the gateways share one folder, and so fill their database's disk too.
        names = "abc" if request.param == "postgresql" else "aaa"
        disks = {name: tmp_path / f"disk-{name}" for name in names}
        for disk in disks.values():
            if not stack.enter_context(small_disk(disk, "256m")).is_mount():
                pytest.skip("NOT CHECKED: this user may not mount a small disk")
        if request.param == "postgresql":
            postgres = request.getfixturevalue("postgres")
            flags = ("--database-url", postgres.new_database())
            outages, rounds = [postgres.stopped, postgres.frozen], ROUNDS
        else:
            flags = ()
            outages = [lambda: locked(disks["a"] / "data/kvgrove.db")]
            rounds = max(ROUNDS // 4, len(FAULTS))
        gateways = [
            Gateway(tiny_model, tmp_path / f"gateway-{number}", disks[name], flags)
            for number, name in enumerate(names)
        ]
        for gateway in gateways:
            stack.callback(gateway.stop)
            gateway.launch()
        for gateway in gateways:
            gateway.server.wait_until_healthy()
        yield gateways, outages, rounds


def test_billing_and_budgets_hold_through_kills_outages_and_full_disks(site):
    gateways, outages, rounds = site
    rng = random.Random(0)
    unlimited = Payer("unlimited", gateways[0].server.new_tenant("unlimited"))
    budgeted = [budgeted_payer(gateways[0], number) for number in range(rounds)]
    traffic = Traffic([each.server.url for each in gateways], [unlimited])
    done, began = Counter(), time.monotonic()
    with traffic.running(clients=6):
        for number in range(rounds):
            # A fresh budget in each round, while the two before it go on being spent.
            traffic.payers = [unlimited, *budgeted[max(number - 2, 0) : number + 1]]
            faults, victim = FAULTS[number % len(FAULTS)], rng.choice(gateways)
            time.sleep(rng.uniform(0.3, 1))
            with ExitStack() as stack:
                if "outage" in faults:
                    stack.enter_context(rng.choice(outages)())
                if "full disk" in faults:
                    stack.enter_context(filled(victim.disk, []))
                time.sleep(rng.uniform(0.5, 2))
                if "kill" in faults:
                    victim.server.process.kill()
                    traffic.urls = [each.server.url for each in gateways if each is not victim]
            if "kill" in faults:
                victim.start()
                traffic.urls = [each.server.url for each in gateways]
            done.update(faults)
        round_seconds = (time.monotonic() - began) / rounds

    for gateway in gateways:
        patiently(lambda: httpx.get(f"{gateway.server.url}/health").is_success, "health")  # noqa: B023
        gateway.stop()
        assert gateway.server.process.returncode == 0, gateway.server.log()
    gateways[0].start()
    with gateways[0].admin() as admin:
        rows = billing.usage_rows(admin)

    calls = traffic.calls
    broken = [call for call in calls if not call.is_complete and call.output_tokens]
    billing.assert_billed_as_received(calls, rows)
    spent_shares = billing.assert_no_budget_is_passed(calls, rows)
    spent = sum(share > 0.95 for share in spent_shares)
    print(
        f"\n{rounds} rounds of {round_seconds:.1f} s {dict(done)}: "
        f"{len(calls)} replies, {len(broken)} of them broken; "
        f"{sum(call.output_tokens for call in calls)} output tokens received and "
        f"{sum(row['output_tokens'] for row in rows)} billed; {spent} budgets spent to the end; "
        f"refusals {dict(traffic.refusals)}"
    )
    assert len(broken) > rounds / 5
    assert spent > rounds / 3
    assert {status for status, _ in traffic.refusals} <= {429, 503}
    for gateway in gateways:
        for log in gateway.folder.glob("*.log"):
            assert "Traceback" not in log.read_text(), log
