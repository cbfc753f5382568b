"""Which earlier prompt a request is set beside. The cache here keeps all that it is given."""

import pickle
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from kvgrove.gateway.insight.explainer import Explainer
from kvgrove.gateway.insight.records import MissingSnapshot, RequestRecord, cache_use
from kvgrove.gateway.preparation.prepare import PreparedPrompt, PreparedRequest
from kvgrove.prompts.conversation import Conversation, Message, Rendered, Tool, ToolCall
from kvgrove.prompts.prefix import common_length
from kvgrove.protocol import Caching, Finish
from kvgrove_radix.tree.removals import Loss, SnapshotMiss
from kvgrove_radix.tree.tokens import as_tokens
from tests.prompts.chats import CITY, PLAIN, STRICT, TAGGED, TOOLS, renderer_for, tool_loop
from tests.vocabularies import CHATML


def prose(seed, words=40):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=5)) for _ in range(words))


POLICY = prose("policy", 100)


def chat(*turns, system=POLICY, tools=TOOLS):
    roles = ["user", "assistant"] * len(turns)
    messages = [Message(role, prose(turn, 8)) for role, turn in zip(roles, turns, strict=False)]
    return Conversation([Message("system", system), *messages] if system else messages, tools)


class Traffic:
    def __init__(self, renderer, caches_prompts=True):
        self.renderer, self.forgotten, self.cache, self.sent = renderer, [], {}, 0
        self.explainer = Explainer(CollectorRegistry(), caches_prompts, self.forgotten.append)
        self.caches_prompts = caches_prompts

    def send(self, prompt, tenant="a", canonical=False, salt="", store=True, reply="", **finished):
        config = SimpleNamespace(canonical_tools=canonical)
        caller = SimpleNamespace(tenant_id=tenant, prompt_hash_key=tenant.encode(), config=config)
        if isinstance(prompt, str):
            rendered, prompt = Rendered(self.renderer.text(prompt)), None
        else:
            rendered = self.renderer.render(prompt, caller.prompt_hash_key, canonical)
        ids = self.token_ids = rendered.token_ids
        held = self.cache.setdefault((tenant, salt), [])
        cached = max((common_length(ids[:-1], each) for each in held), default=0)
        store = store and self.caches_prompts
        output = self.renderer.text(reply)[1:]
        held += [ids + output] if store else []
        counts = {"cached_tokens": cached, "computed_tokens": len(ids) - cached, "output_tokens": 1}
        times = {"queue_ms": 0, "prefill_ms": 0, "output_ms": 0}
        finish = Finish(reason="length", stored=store, **times, **counts | finished)
        caching = Caching(salt=salt, store=store)
        prepared = PreparedRequest(
            model="m",
            prompts=[PreparedPrompt(rendered, prompt, caching, "", [None])],
            prompt_param="messages",
            submitted_tokens=len(ids),
            clamped_to_tokens=None,
        )
        self.sent += 1
        self.record = RequestRecord(
            id=f"r{self.sent}", created=0, model="m", prompt_tokens=len(ids)
        )
        watch = self.explainer.watch(caller, prepared)
        watch.admitted(self.record)
        self.record.cache = cache_use([finish], 1)
        watch.settled([finish], [as_tokens(output)])
        return self.record.cache

    def reasons(self, *prompts, **options):
        return [self.send(prompt, **options).miss_reason for prompt in prompts]

    def verdict(self, *prompts, **options):
        use = [self.send(prompt, **options) for prompt in prompts][-1]
        return use.miss_reason, use.diverged_at

    def causes(self, tenant="a"):
        return [miss.cause for miss in self.explainer.report(tenant).misses]


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    templates = {"tools first": PLAIN, "system first": CHATML, "strict": STRICT, "tagged": TAGGED}
    return {n: renderer_for(tmp_path_factory.mktemp("model"), t) for n, t in templates.items()}


@pytest.fixture(params=["tools first", "system first"])
def traffic(request, renderers):
    return Traffic(renderers[request.param])


def test_conversations_that_only_grow_are_never_blamed(traffic):
    turns = [chat(*"abcde"[:n]) for n in (1, 3, 5)], [chat(*"vwxyz"[:n]) for n in (1, 3, 5)]
    interleaved = [each for pair in zip(*turns, strict=True) for each in pair]
    assert traffic.reasons(*interleaved) == ["first_seen"] * 2 + ["none"] * 4
    assert traffic.reasons(chat(*"abc"), chat("q")) == ["none", "first_seen"]
    assert traffic.causes() == []


def test_conversations_that_open_alike_or_meet_again_are_not_blamed(traffic):
    for turns in ("abcde", "axcde", "abyde", "zbcde"):
        traffic.reasons(*(chat(*turns[:n]) for n in (1, 3, 5)))
    assert traffic.causes() == []


def test_another_application_is_not_blamed(traffic):
    other = chat("b", system=prose("other"), tools=(Tool("search", prose("search"), CITY),))
    assert traffic.reasons(chat("a"), other) == ["first_seen"] * 2
    assert traffic.reasons(chat("b")) == ["first_seen"]


def test_new_questions_after_worked_examples_stop_being_taken_for_edits(traffic):
    assert traffic.reasons(*(chat("a", "b", question) for question in "wxyz"))[2:] == ["none"] * 2


@pytest.mark.parametrize("turns", ["abc", "x"], ids=["same conversation", "new question"])
def test_a_clock_in_the_system_prompt_is_pointed_at(traffic, turns):
    traffic.send(chat("a", system=f"It is 10:41. {POLICY}"))
    use = traffic.send(chat(*turns, system=f"It is 10:42. {POLICY}"))
    assert (use.miss_reason, use.diverged_at) == ("system_changed", "messages[0]")
    assert traffic.renderer.decode(traffic.token_ids[: use.diverged_at_token]).endswith("10:4")
    assert 0.8 * len(traffic.renderer.text(POLICY)) < use.lost_tokens < use.computed_tokens


def test_the_clients_own_name_for_a_message_is_used(traffic):
    def named(system):
        return Conversation([Message("system", system, source="system"), Message("user", "Hi")])

    assert traffic.verdict(named("One"), named("Two")) == ("system_changed", "system")


MORE = (*TOOLS, Tool("search", "Look it up.", CITY))
RESPELT = replace(MORE[2], parameters=dict(reversed(CITY.items())))


@pytest.mark.parametrize("turns", ["abc", "x"], ids=["same conversation", "new question"])
@pytest.mark.parametrize(
    ("tools", "cause", "where"),
    [
        (MORE[::-1], "tools_reordered", "tools[0]"),
        ((MORE[0], MORE[2], MORE[1]), "tools_reordered", "tools[1]"),
        ((replace(MORE[0], description="Sun."), *MORE[1:]), "tools_changed", "tools[0]"),
        (MORE[::2], "tools_changed", "tools[1]"),
    ],
)
def test_changed_tools_are_pointed_at(traffic, turns, tools, cause, where):
    verdict = traffic.verdict(chat("a", tools=MORE), chat(*turns, tools=tools))
    assert (verdict, traffic.causes()) == (("tools_changed", where), [cause])


@pytest.mark.parametrize(
    ("before", "after", "where"),
    [
        (TOOLS, MORE, 2),
        (MORE, TOOLS, 2),
        (MORE, (*TOOLS, RESPELT), 2),
        (MORE, (), 0),
        ((), MORE, 0),
    ],
)
def test_a_change_at_the_end_of_the_tools_is_pointed_at(traffic, before, after, where):
    verdict = traffic.verdict(chat("a", tools=before), chat(*"abc", tools=after))
    assert verdict == ("tools_changed", f"tools[{where}]")


def test_tools_that_swap_on_every_turn_are_blamed_on_every_turn(traffic):
    turns = (chat(*"abcde"[:n], tools=TOOLS[::step]) for n, step in [(1, 1), (3, -1), (5, 1)])
    assert traffic.reasons(*turns) == ["first_seen", "tools_changed", "tools_changed"]


def test_canonical_tools_end_the_blame_and_show_in_the_record(traffic):
    turns = chat("a"), chat(*"abc", tools=TOOLS[::-1])
    assert traffic.reasons(*turns, canonical=True) == ["first_seen", "none"]
    assert traffic.record.canonical_tools


@pytest.mark.parametrize(
    ("turns", "where"),
    [("Xbcdefg", 1), ("aXcdefg", 2), ("abXdefg", 3), ("abcdX", 5), ("cdefg", 1), ("Xdefg", 1)],
)
def test_an_edited_or_shortened_history_is_pointed_at(traffic, turns, where):
    history = (chat(*"abcde"[:n]) for n in (1, 3, 5))
    assert traffic.verdict(*history, chat(*turns)) == ("messages_changed", f"messages[{where}]")


def test_a_removed_system_prompt_is_named(traffic):
    verdict = traffic.verdict(chat("a", tools=()), chat(*"abc", system="", tools=()))
    assert verdict == ("system_changed", "system")


@pytest.mark.parametrize("other", [{"call_id": "call_2"}, {"response": '{"sky":"grey"}'}])
def test_other_call_ids_or_spacing_are_told_from_an_edit(renderers, other):
    traffic = Traffic(renderers["strict"])
    assert traffic.reasons(tool_loop(), tool_loop(**other))[1] == "messages_changed"
    assert traffic.causes() == ["messages_respelt"]


def test_a_template_that_moves_the_tools_is_named_as_the_cause(renderers):
    traffic = Traffic(renderers["strict"])
    traffic.reasons(chat("a"), chat(*"abc"))
    assert traffic.causes() == ["rendered_differently"]


@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["same tools", "no tools"])
@pytest.mark.parametrize("form", ["turns", "one message", "turns and an instruction"])
def test_two_agents_that_read_one_growing_transcript_are_not_blamed(traffic, form, tools):
    def moderated(turns):
        system, *transcript = chat(*turns, system=prose("moderator", 100)).messages
        if form == "one message":
            transcript = [Message("user", "\n".join(each.content for each in transcript))]
        elif form == "turns and an instruction":
            transcript.append(Message("user", "Is it polite?"))
        return Conversation([system, *transcript], tools)

    turns = "abcdefgh"
    prompts = [each for n in (1, 3, 5, 7) for each in (chat(*turns[:n]), moderated(turns[: n + 1]))]
    assert traffic.reasons(*prompts)[2:] == ["none"] * 6


def test_a_changed_system_prompt_of_one_of_two_agents_is_still_blamed(traffic):
    traffic.reasons(chat("a"), chat(*"ab", system=prose("moderator")), chat(*"abc"))
    assert traffic.reasons(chat(*"abcde", system=f"Now: {POLICY}")) == ["system_changed"]


ANSWER = prose("answer", 10)


@pytest.mark.parametrize(
    ("reply", "sent_back", "options"),
    [
        (f"<think>Hm.</think>{ANSWER}", Message("assistant", ANSWER), {}),
        (f"<think>Hm.</think>{ANSWER}", Message("assistant", ANSWER, reasoning="Hm."), {}),
        (f"<think>Hm.</think>{ANSWER}", Message("assistant", f"<think>Hm.</think>{ANSWER}"), {}),
        (ANSWER, Message("assistant", ANSWER), {"enable_thinking": False}),
    ],
    ids=["not sent back", "as reasoning", "in the text", "the template's empty block"],
)
def test_a_think_block_that_the_template_drops_is_named(renderers, reply, sent_back, options):
    traffic, first = Traffic(renderers["tagged"]), replace(chat("a"), template_kwargs=options)
    traffic.send(first, reply=f"{reply}<|im_end|>")
    second = replace(first, messages=[*first.messages, sent_back, Message("user", "Why?")])
    use = traffic.send(second)
    assert (traffic.causes(), use.diverged_at) == (["rendered_differently"], "messages[2]")
    assert use.diverged_at_token == use.cached_tokens
    assert use.lost_tokens == len(traffic.renderer.text(ANSWER)[1:])
    assert traffic.reasons(second) == ["none"]


@pytest.mark.parametrize("reply", [ANSWER, "<think>Hm.</think>Another answer."])
def test_a_reply_printed_as_it_was_or_never_given_is_not_blamed(renderers, reply):
    traffic, first = Traffic(renderers["tagged"]), chat("a")
    traffic.send(first, reply=f"{reply}<|im_end|>")
    turns = [*first.messages, Message("assistant", ANSWER), Message("user", "Why?")]
    assert traffic.reasons(replace(first, messages=turns)) == ["none"]


def test_raw_prompts_are_explained_too(traffic):
    prompts = [f"1 {POLICY}", f"1 {POLICY} {prose(1)}", f"1 {POLICY} {prose(2)}", prose(3)]
    assert traffic.reasons(*prompts) == ["first_seen", "none", "first_seen", "first_seen"]
    assert traffic.verdict(f"2 {POLICY}") == ("messages_changed", "prompt")


def test_no_other_tenant_or_salt_is_compared_with(traffic):
    traffic.send(tool_loop())
    changed = replace(tool_loop(), tools=TOOLS[::-1])
    for other in ({"tenant": "b"}, {"salt": "s"}):
        assert traffic.reasons(changed, **other) == ["first_seen"]
        assert traffic.explainer.compare(other.get("tenant", "a"), traffic.record.id, "r1") is None
    assert [traffic.explainer.report(t).repeats.tool_sets.count for t in "ab"] == [0, 0]


def test_a_prompt_that_was_cancelled_early_was_not_stored(traffic):
    assert traffic.send(chat("a"), computed_tokens=0).miss_reason is None
    traffic.cache.clear()
    assert traffic.reasons(chat("b")) == ["not_stored"]


@pytest.mark.parametrize("reason", ["evicted", "purged"])
def test_a_loss_that_the_worker_has_forgotten_is_still_named(traffic, reason):
    traffic.send(chat("a"))
    traffic.cache.clear()
    traffic.explainer.purged("a" if reason == "purged" else "b")
    assert traffic.reasons(chat(*"abc")) == [reason]


def test_the_costlier_of_two_causes_is_the_reason_and_both_are_reported(traffic):
    traffic.send(chat(*"abcde"))
    traffic.cache.clear()
    use = traffic.send(chat(*"abXde"), loss=Loss("expired", 400))
    assert (use.miss_reason, traffic.causes()) == ("expired", ["expired", "messages_changed"])


def test_with_the_cache_off_that_is_the_only_cause(renderers):
    traffic = Traffic(renderers["tools first"], caches_prompts=False)
    assert traffic.reasons(chat("a"), chat("a", tools=TOOLS[::-1]), chat("a")) == ["cache_off"] * 3
    assert traffic.causes() == ["cache_off"]
    assert traffic.record.cache.lost_tokens > len(traffic.token_ids) - 20


def test_repeats_are_counted_by_what_became_of_their_tokens(renderers):
    def asking(question):
        call = Message("assistant", "", (ToolCall("1", "weather", "{}"),))
        return Conversation([Message("user", question), call, Message("tool", "x" * 50)], TOOLS)

    traffic = Traffic(renderers["tools first"])
    traffic.reasons(asking("a"), asking("a"), asking("b"))
    use = traffic.send(asking("c"), blended_tokens=30)
    assert use.blended_tokens == 30
    assert use.cached_tokens + use.blended_tokens + use.computed_tokens == len(traffic.token_ids)
    repeats = traffic.explainer.report("a").repeats
    responses, sets = repeats.tool_responses, repeats.tool_sets
    assert (responses.count, responses.reused_tokens) == (3, 50)
    assert (responses.recomputed_tokens, responses.blended_tokens) == (50 + 20, 30)
    assert (sets.count, sets.recomputed_tokens) == (3, 0)
    assert sets.reused_tokens > 3 * 200


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        (chat(*"abcde"), "none"),
        (chat(*"abc", tools=TOOLS[::-1]), "tools_changed"),
        (chat(*"abc", system="Other."), "system_changed"),
        (chat("x"), "messages_changed"),
    ],
)
def test_a_request_is_compared_with_a_named_one(traffic, later, reason):
    traffic.reasons(chat(*"abc"), later, later)
    comparison = traffic.explainer.compare("a", "r3", "r1")
    assert (comparison.reason, comparison.lost_tokens > 0) == (reason, reason != "none")
    assert traffic.explainer.compare("a", "r3", "unknown") is None


def test_nothing_of_the_text_is_kept_and_a_deleted_tenant_leaves_nothing(traffic):
    traffic.reasons(chat("a"), chat("a", tools=TOOLS[::-1]))
    kept = pickle.dumps(traffic.explainer._memory.history.find("a", "r1"))
    words = [*POLICY.split(), "weather"]
    assert not any(word.encode() in kept for word in words)
    traffic.explainer.forget("a")
    assert (traffic.forgotten, traffic.causes()) == (["a"], [])
    assert traffic.explainer.compare("a", "r2", "r1") is None


@pytest.mark.parametrize("cause", [None, "evicted", "expired", "purged"])
def test_tokens_that_match_without_a_snapshot_are_named_with_its_fate(renderers, cause):
    traffic = Traffic(renderers["tools first"])
    tokens = traffic.send(chat("a")).computed_tokens
    resumed = {"cached_tokens": 40, "computed_tokens": tokens - 40}
    use = traffic.send(chat("a"), snapshot_miss=SnapshotMiss(tokens - 1, cause), **resumed)
    assert (use.miss_reason, use.diverged_at_token) == ("no_snapshot", 40)
    assert use.lost_tokens == tokens - 41
    assert use.missing_snapshot == MissingSnapshot(tokens - 1, 40, cause or "never_made")
    assert traffic.causes() == [f"snapshot_{cause or 'never_made'}"]
    assert use.avoidable_tokens == (0 if cause == "purged" else tokens - 41)


def test_a_few_tokens_past_a_snapshot_are_shown_and_are_no_miss(renderers):
    traffic = Traffic(renderers["tools first"])
    tokens = traffic.send(chat("a")).computed_tokens
    resumed = {"cached_tokens": tokens - 3, "computed_tokens": 3}
    use = traffic.send(chat("a"), snapshot_miss=SnapshotMiss(tokens - 1, None), **resumed)
    assert (use.miss_reason, traffic.causes()) == ("none", [])
    assert use.missing_snapshot == MissingSnapshot(tokens - 1, tokens - 3, "never_made")


def test_amplification_counts_what_was_evicted_or_preempted_and_not_what_is_new(renderers):
    traffic = Traffic(renderers["tools first"])
    assert traffic.explainer.report("a").prefill_amplification is None
    tokens = traffic.send(chat("a")).computed_tokens
    assert traffic.explainer.report("a").prefill_amplification == 1
    cold = {"cached_tokens": 0, "computed_tokens": tokens, "recomputed_tokens": 50}
    traffic.send(chat("a"), loss=Loss("evicted", tokens - 1), **cold)
    assert traffic.explainer.report("a").prefill_amplification == (2 * tokens + 50) / (tokens + 1)
