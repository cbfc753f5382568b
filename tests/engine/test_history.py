"""Which earlier replies a sequence may draft from, and for how long."""

import pytest

from kvgrove.engine.scheduling.step_times import StepFeatures, StepTimes
from kvgrove.engine.speculation import history as module
from kvgrove.engine.speculation.history import BOUNDARY, OVERHEAD_TOKENS, ReplyHistory
from kvgrove.protocol import Caching, Configure, Purge, SessionQuery
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens
from tests.engine.driving import Driver

PROMPT = [5, 6, 7]
SAMPLING = {"max_tokens": 28, "temperature": 2.0, "seed": 1, "ignore_eos": True}
IN_SESSION = Caching(session_id="s")


class Clocked(Driver):
    def __init__(self, model, **settings):
        self.seconds = 0.0
        super().__init__(model, lambda: self.seconds, enable_speculation=True, **settings)

    def repeats(self, **options):
        """Whether the reply was drafted. It hardly repeats itself, so an earlier one gave that."""
        before = self.engine.stats(0).accepted_tokens
        self.one(PROMPT, **SAMPLING | options)
        return self.engine.stats(0).accepted_tokens - before > 15

    def skip(self, seconds):
        self.seconds += seconds
        self.engine.expire()

    @property
    def kept_tokens(self):
        return self.engine.replies.charged_tokens


@pytest.fixture
def driver(tiny_model, monkeypatch):
    monkeypatch.setattr(StepTimes, "costs", StepFeatures(step=0.01))
    return Clocked(tiny_model)


def test_a_reply_is_drafted_from_an_earlier_one_and_each_seed_keeps_its_tokens(tiny_model, driver):
    assert [driver.repeats(), driver.repeats()] == [False, True]
    plain = Driver(tiny_model)
    for seed in range(6):
        options = SAMPLING | {"seed": seed, "top_k": 2}
        assert driver.one(PROMPT, **options).token_ids == plain.one(PROMPT, **options).token_ids


def test_no_draft_crosses_a_tenant_or_a_salt(driver):
    owners = [{}, {"tenant": "b"}, {"caching": Caching(salt="x")}, {"caching": Caching(salt="y")}]
    assert [driver.repeats(**each) for each in owners * 2] == [False] * 4 + [True] * 4


def test_a_request_that_stores_nothing_leaves_no_reply(tiny_model, driver):
    driver.repeats(caching=Caching(store=False))
    uncached = Clocked(tiny_model, enable_prefix_caching=False)
    uncached.repeats()
    assert driver.kept_tokens == uncached.kept_tokens == 0


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize(
    "query",
    [Purge(0, "a"), Purge(0, None), Purge(0, "a", forget=True), SessionQuery(0, "a", "s", "close")],
    ids=["tenant", "all", "deleted", "session"],
)
def test_a_purge_takes_the_replies_that_ended_and_those_that_run(driver, query, is_running):
    driver.submit(PROMPT, caching=IN_SESSION, **SAMPLING)
    for _ in range(5 if is_running else 30):
        driver.step()
    driver.engine.answer(query)
    assert driver.kept_tokens == 0
    driver.drain()
    assert not driver.repeats()


def test_closing_a_session_spares_other_replies(driver):
    driver.repeats(seed=2)
    driver.repeats(caching=IN_SESSION)
    driver.repeats(seed=3, caching=Caching(session_id="other"))
    driver.repeats(tenant="b", caching=IN_SESSION)
    driver.engine.answer(SessionQuery(0, "a", "s", "close"))
    assert [driver.repeats(seed=seed) for seed in (1, 2, 3)] == [False, True, True]
    assert driver.repeats(tenant="b")


@pytest.mark.parametrize(
    ("share", "caching"),
    [(Share(max_idle_seconds=60), Caching()), (Share(session_ttl_seconds=60), IN_SESSION)],
    ids=["idle", "session"],
)
def test_a_reply_expires_in_an_idle_engine(driver, share, caching):
    driver.engine.answer(Configure(0, Rules(default=share)))
    driver.repeats(caching=caching)
    driver.skip(59)
    assert driver.kept_tokens > 0
    driver.skip(2)
    assert driver.kept_tokens == 0


def test_memory_is_bounded_and_shared_by_weight(monkeypatch):
    monkeypatch.setattr(module, "CAPACITY_TOKENS", 8000)
    monkeypatch.setattr(module, "TENANT_TOKENS", 7000)
    cache = PrefixCache(1, 16, Rules(shares={"heavy": Share(weight=3)}))
    history, charge = ReplyHistory(cache), 100
    length = charge - OVERHEAD_TOKENS - 1

    def add(tenant_id, token_id, salt=""):
        history.add(cache.open(Namespace(tenant_id, salt)), as_tokens([token_id] * length), 1)
        assert history.charged_tokens <= 8000

    def kept(tenant_id, salt=""):
        return history.text_of(Namespace(tenant_id, salt)).count(BOUNDARY)

    for number in range(200):
        add("heavy", number)
    assert kept("heavy") == 7000 // charge
    add("quiet", 0)
    for number in range(200, 400):
        add("heavy", number)
        add("salted", number, salt=str(number))
    salted = sum(kept("salted", str(number)) for number in range(200, 400))
    assert kept("quiet") == 1
    assert 2.4 < kept("heavy") / salted < 3.6
    assert history.charged_tokens == charge * (1 + kept("heavy") + salted)
    assert history.text_of(Namespace("heavy"))[0] == 400 - kept("heavy")
