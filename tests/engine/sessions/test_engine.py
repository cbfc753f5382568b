"""Session admission through a real engine, whose clock counts the tokens that it has computed."""

from kvgrove.protocol import Caching, Purge
from tests.engine.driving import Driver
from tests.engine.tiers.driving import prompt


class Metered(Driver):
    def __init__(self, model):
        self.seconds = 0.0
        super().__init__(
            model, lambda: self.seconds, kv_cache_tokens=512, max_session_wait_seconds=300
        )
        forward = self.engine.runner.forward

        def timed_forward(plan):
            self.seconds += 0.01 * sum(len(chunk.token_ids) for chunk in plan.chunks)
            forward(plan)

        self.engine.runner.forward = timed_forward


def beside_a_resident(model):
    """An engine with a session that keeps returning, and the id of a request that has no room."""
    driver = Metered(model)
    for tokens in range(300, 340, 10):
        driver.seconds += 0.5
        driver.one(prompt(1, tokens), max_tokens=2)
    newcomer = driver.submit(prompt(2, 400), max_tokens=2)
    driver.step()
    return driver, newcomer


def test_the_engine_rests_while_a_request_is_parked_and_reports_the_wait(tiny_model):
    driver, newcomer = beside_a_resident(tiny_model)
    stats = driver.engine.stats(0)
    assert (stats.waiting_sequences, stats.running_sequences) == (1, 0)
    sent_at = driver.seconds
    while not driver.engine.scheduler.running:
        rested_until = driver.seconds = driver.seconds + driver.engine.rest_seconds
        driver.step()
    driver.drain()
    finish = driver.replies[newcomer].finish
    assert 500 < finish.session_wait_ms == 1000 * (rested_until - sent_at) <= finish.queue_ms


def test_a_purge_lets_a_parked_request_in_and_other_tenants_never_wait(tiny_model):
    driver, newcomer = beside_a_resident(tiny_model)
    other = driver.submit(prompt(3, 100), "b", Caching(session_id="s"), max_tokens=1)
    assert driver.engine.rest_seconds == 0
    driver.step()
    assert driver.replies[other].finish.queue_ms == 0
    driver.engine.answer(Purge(0, "a"))
    driver.step()
    assert driver.replies[newcomer].token_ids
