"""Whether the real model still reads a tool response whose KV came from another conversation."""

import json
from collections import Counter

import numpy as np
import pytest

from kvgrove.prompts.conversation import Conversation, Message, ToolCall
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import Caching, Segment, SessionQuery
from kvgrove_tenants.directory.config import TenantConfig
from tests.engine.driving import Driver

pytestmark = pytest.mark.acceptance

DEFAULT = TenantConfig().blend_recompute_fraction
POOL_TOKENS = 65_536
CURVE_QUESTIONS = 100  # the other shares are tried on this many
AT_ONCE = 6  # reservations
# Hard to guess, and behind the part that is recomputed by default.
FIELDS = {
    "first flight number": lambda found: found["flights"][0]["flight_number"],
    "date of the first flight": lambda found: found["flights"][0]["date"],
    "first name of the first passenger": lambda found: found["passengers"][0]["first_name"],
    "date of birth of the first passenger": lambda found: found["passengers"][0]["dob"],
    "payment id": lambda found: found["payment_history"][0]["payment_id"],
    "creation time": lambda found: found["created_at"][:10],
}


def reservations(recordings):
    """Each distinct one that was looked up, with the conversation up to its first look-up."""
    found = {}
    for recording in recordings:
        history = []
        for message in recording["traj"]:
            if message.get("name") == "get_reservation_details" and message["content"][0] == "{":
                found.setdefault(message["content"], list(history))
            if message["role"] in ("system", "user") and len(history) < 2:
                history.append(Message(message["role"], message["content"]))
    return list(found.items())


def looked_up(history, response, *after):
    arguments = json.dumps({"reservation_id": json.loads(response)["reservation_id"]})
    call = Message("assistant", "", (ToolCall("call", "get_reservation_details", arguments),))
    messages = [*history, call, Message("tool", response, tool_call_id="call"), *after]
    return Conversation(messages, continues_last=bool(after))


class Examiner:
    def __init__(self, model):
        self.renderer = Renderer(model)
        self.driver = Driver(model, kv_cache_tokens=POOL_TOKENS)

    def submit(self, conversation, max_tokens, **caching):
        rendered = self.renderer.render(conversation, b"", False)
        responses = [s for s in rendered.spans if conversation.messages[s.index].role == "tool"]
        segments = tuple(Segment(span.start, span.stop) for span in responses)
        caching = Caching(blends=True, segments=segments, **caching)
        return self.driver.submit(rendered.token_ids, caching=caching, max_tokens=max_tokens)

    def right_answers(self, system, questions, fraction):
        """The session is closed afterwards, so that the next round finds only the sources."""
        history = [system, Message("user", "Please look up my reservation.")]
        asked = {}
        for response, field in questions:
            question = Message("user", f"What is the {field} of the reservation?")
            opening = Message("assistant", f'The {field} is "')
            conversation = looked_up(history, response, question, opening)
            length = len(self.renderer.text(expected(response, field)))
            options = {"session_id": "round", "blend_recompute_fraction": fraction}
            asked[response, field] = self.submit(conversation, length + 1, **options)
        self.driver.drain()
        self.driver.engine.answer(SessionQuery(0, "a", "round", "close"))
        replies = {key: self.driver.replies[each] for key, each in asked.items()}
        blended = {key[0] for key, reply in replies.items() if reply.finish.blended_tokens}
        assert blended == ({response for response, _ in questions} if fraction < 1 else set())
        return [key for key, reply in replies.items() if expected(*key) in reply.text]


def expected(response, field):
    return FIELDS[field](json.loads(response))


@pytest.mark.parametrize(
    ("system_prompt", "wanted_questions", "least_kept"), [("same", 200, 0.95), ("other", 100, 0.9)]
)
def test_blended_responses_answer_as_exact_ones_do(
    real_model, shared_data, monkeypatch, system_prompt, wanted_questions, least_kept
):
    recordings = json.loads((shared_data / "tau-bench" / "gpt-4o-airline.json").read_text())
    examiner, pending = Examiner(real_model), reservations(recordings)
    system = Message("system", "You answer questions about airline reservations.")
    if system_prompt == "same":
        system = Message("system", recordings[0]["traj"][0]["content"])
    pool = examiner.driver.engine.runner.pool
    move = pool.move

    def move_zeros(sources, targets, turn):
        move(np.full_like(sources, POOL_TOKENS - 1), targets, turn)  # that slot is never written

    asked, right = Counter(), Counter()  # by the share recomputed
    while right[1.0] < wanted_questions:
        assert pending, f"only {right[1.0]} questions were answered rightly with exact KV"
        group, pending = pending[:AT_ONCE], pending[AT_ONCE:]
        for response, history in group:
            examiner.submit(looked_up(history, response), 0)
        examiner.driver.drain()
        curve = [0.0, 0.3, 0.5] if right[1.0] < CURVE_QUESTIONS else []
        questions = [(response, field) for response, _ in group for field in FIELDS]
        for setting in [1.0, DEFAULT, "zeroed", *curve]:
            with monkeypatch.context() as patch:
                if setting == "zeroed":
                    patch.setattr(pool, "move", move_zeros)
                fraction = DEFAULT if setting == "zeroed" else setting
                answered = examiner.right_answers(system, questions, fraction)
            asked[setting] += len(questions)
            right[setting] += len(answered)
            questions = answered if setting == 1.0 else questions
        print({setting: f"{right[setting]} of {asked[setting]}" for setting in asked}, flush=True)

    assert right[DEFAULT] >= least_kept * right[1.0]
    assert right["zeroed"] < 0.3 * right[1.0]
