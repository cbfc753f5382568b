import random
from collections import Counter

import pytest

from kvgrove_tenants.callers import Caller
from kvgrove_tenants.quotas.book import Quotas
from kvgrove_tenants.quotas.claim import discounted
from kvgrove_tenants.quotas.denial import Denial, Obstacle
from kvgrove_tenants.terms import Quota, Terms
from kvgrove_tenants.usage.scopes import end_user_scope, key_scope, month_of, tenant_scope

NEW_YEAR = 1_798_761_600  # 2027-01-01 00:00 UTC
NO_LIMITS = Quota()


class World:
    def __init__(self):
        self.now = NEW_YEAR - 100_000.0
        self.spent = Counter()
        self.quotas = Quotas(self, lambda: self.now, lambda: self.now)

    def spent_tokens(self, scope, month):
        return self.spent[scope, month]

    def settle(self, reservation, tokens, key="k", user=""):
        reservation.settle(tokens)
        for scope in (tenant_scope("t"), key_scope(key), end_user_scope("t", user)):
            self.spent[scope, month_of(self.now)] += tokens

    def denial(self, *request):
        with pytest.raises(Denial) as caught:
            self.quotas.reserve(*request)
        return caught.value


def caller(key="k", key_quota=NO_LIMITS, **terms):
    return Caller("t", "acme", Terms(**terms), key, key_quota, b"")


@pytest.mark.parametrize("seed", range(10))
def test_no_limit_is_passed_and_every_wait_is_enough(seed):
    rng, world = random.Random(seed), World()
    terms = {
        "tokens_per_minute": 2000,
        "requests_per_minute": 20,
        "max_concurrent_requests": 4,
        "monthly_token_budget": 9000,
        "end_user_quota": Quota(monthly_token_budget=4000, tokens_per_minute=700),
    }
    callers = [caller("a", Quota(max_concurrent_requests=1), **terms), caller("b", **terms)]
    running, began, admitted = [], world.now, 0
    for _ in range(600):
        world.now += rng.choice([0, 0, 0.5])
        if rng.random() < 0.4:
            who, user, prompt = rng.choice(callers), rng.choice("xyz"), rng.randint(1, 200)
            before = world.quotas.rates(who, user)
            try:
                reservation = world.quotas.reserve(who, user, prompt, 900)
            except Denial as denial:
                assert world.quotas.rates(who, user) == before
                if running or denial.obstacle not in (Obstacle.TOKEN_RATE, Obstacle.REQUEST_RATE):
                    continue
                world.now += denial.retry_seconds + 0.001
                reservation = world.quotas.reserve(who, user, prompt, 900)
            running.append([reservation, prompt, who.key_id, user])
            admitted += 1
        elif running:
            request, tokens = rng.choice(running), rng.randint(1, 150)
            if rng.random() < 0.6 and request[0].take(tokens):
                request[1] += tokens
            else:
                running.remove(request)
                world.settle(*request)
        month = month_of(world.now)
        assert len(running) <= 4
        assert sum(request[2] == "a" for request in running) <= 1
        assert admitted <= 20 + (world.now - began) / 3
        assert world.spent[tenant_scope("t"), month] + sum(each[1] for each in running) <= 9000
        assert all(world.spent[end_user_scope("t", user), month] <= 4000 for user in "xyz")
    assert world.spent[tenant_scope("t"), month] > 8000


def test_a_long_reply_puts_the_minute_into_debt():
    world, who = World(), caller(tokens_per_minute=600)
    reservation = world.quotas.reserve(who, "", 100, 5000)
    assert reservation.take(1100)
    world.settle(reservation, 1200)
    assert world.denial(who, "", 9, 1).retry_seconds == pytest.approx(61)


def test_a_refund_of_what_has_drained_gives_nothing_extra():
    world, who = World(), caller(tokens_per_minute=100)
    waiting = world.quotas.reserve(who, "", 99, 1)
    world.now += 61
    world.quotas.reserve(who, "", 99, 1)
    waiting.settle(0)
    assert world.quotas.rates(who, "").tokens.remaining == 0


def test_a_lowered_limit_holds_at_once_and_for_at_most_a_minute():
    world = World()
    world.quotas.reserve(caller(tokens_per_minute=10**6), "", 500_000, 1)
    assert world.denial(caller(tokens_per_minute=100), "", 99, 1).retry_seconds == 60


def test_a_spent_budget_returns_with_the_utc_month():
    world, who = World(), caller(monthly_token_budget=50)
    world.settle(world.quotas.reserve(who, "", 40, 99), 50)
    world.now = NEW_YEAR - 1
    denial = world.denial(who, "", 1, 1)
    assert (denial.retry_seconds, "2027-01-01" in str(denial)) == (None, True)
    world.now = NEW_YEAR
    assert world.quotas.reserve(who, "", 40, 99).take(10)


def test_idle_end_users_are_forgotten():
    world, who = World(), caller(end_user_quota=Quota(requests_per_minute=60))
    for user in range(5000):
        world.now += 0.1
        world.quotas.reserve(who, str(user), 1, 1).settle(2)
        assert world.quotas.tracked_scopes < 30


def test_a_discount_is_exact():
    assert [discounted(1000, 900, 0.9), discounted(100, 100, 0.29)] == [190, 71]
