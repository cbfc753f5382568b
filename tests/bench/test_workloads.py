import json

import pytest

from kvgrove.bench.dedup import turns_of
from kvgrove.bench.errors import BenchError
from kvgrove.bench.material import Ruler, generate, read_mt_bench, read_tau_bench
from kvgrove.bench.workloads import Script, agents, chat, cold, copy, fanout, prose
from tests.vocabularies import save_tokenizer

CALL = {"id": "1", "function": {"name": "find", "arguments": "{}"}}
RECORDED = [
    {"role": "system", "content": "policy"},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "one"},
    {"role": "tool", "content": "two"},
    {"role": "assistant", "content": "done"},
]


@pytest.fixture
def ruler(tmp_path):
    save_tokenizer(tmp_path)
    return Ruler(str(tmp_path))


@pytest.fixture
def script(ruler):
    return Script(generate(ruler), ruler, quick=False, seed=0, repeat=0)


@pytest.fixture
def data(tmp_path):
    files = {
        "airline_wiki.md": "Be kind.\r\nBe brief.",
        "airline_tools.json": '[\r\n{"name": "find"}]',
        "gpt-4o-airline.json": json.dumps([{"traj": RECORDED}] * 6),
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    return tmp_path


def test_agents_is_three_tenants_with_growing_conversations(script):
    (scenario,) = agents(script)
    assert (len(scenario.conversations), scenario.concurrency) == (12, 6)
    systems = set()
    for turns in scenario.conversations:
        assert [turn.messages for turn in turns] == [turns[-1].messages[:n] for n in (2, 4, 6, 8)]
        assert {turn.output_tokens for turn in turns} == {80}
        systems.add((turns[0].tenant, turns[0].messages[0]["content"]))
    assert [script.ruler.count(text) for _, text in systems] == [4000] * 3
    assert len({text.splitlines()[0] for _, text in systems}) == 3


def test_cold_prompts_have_their_named_lengths(script):
    for scenario, tokens in zip(cold(script), (512, 4000), strict=True):
        ((request,),) = scenario.conversations
        assert sum(script.ruler.count(m["content"]) for m in request.messages) == tokens
        assert (scenario.name, request.output_tokens) == (f"cold-{tokens}", 64)


def test_fanout_primes_the_prefix_that_eight_questions_share(script):
    (scenario,) = fanout(script)
    requests = [scenario.primer, *(request for (request,) in scenario.conversations)]
    assert len({request.messages[0]["content"] for request in requests}) == 1
    assert len({request.messages[1]["content"] for request in requests}) == 9
    assert scenario.concurrency == 8


@pytest.mark.parametrize("workload", [copy, prose])
def test_speculation_is_measured_on_distinct_replies_that_end_by_themselves(script, workload):
    alone, together = workload(script)
    assert (alone.concurrency, together.concurrency, len(together.conversations)) == (1, 8, 8)
    requests = [request for (request,) in alone.conversations + together.conversations]
    assert len({request.messages[0]["content"] for request in requests}) == 12
    assert not any(request.ignore_eos for request in requests)


def test_recorded_tools_travel_as_text(data, ruler):
    material = read_tau_bench(data)
    assert material.instructions == 'Be kind.\nBe brief.\n\n# Tools\n[{"name": "find"}]'
    (scenario,) = agents(Script(material, ruler, quick=True, seed=0, repeat=0))
    system, *history = scenario.conversations[0][1].messages
    assert ruler.count(system["content"]) == 1000
    assert history == [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "\n".join([json.dumps(CALL["function"])] * 2)},
        {"role": "user", "content": "one\ntwo"},
    ]


def test_too_few_recordings_are_refused(data, ruler):
    with pytest.raises(BenchError, match="12 conversations of 4 turns"):
        agents(Script(read_tau_bench(data), ruler, quick=False, seed=0, repeat=0))


@pytest.mark.parametrize("content", [b"{", b'[{"traj": 1}]', b"\xff"])
def test_a_broken_recording_is_named(data, content):
    (data / "gpt-4o-airline.json").write_bytes(content)
    with pytest.raises(BenchError, match=r"Cannot read \S+gpt-4o-airline\.json"):
        read_tau_bench(data)


def test_chat_is_sixteen_users_on_one_system_prompt(script):
    (scenario,) = chat(script)
    assert (len(scenario.conversations), scenario.concurrency) == (16, 8)
    for turns in scenario.conversations:
        assert [turn.messages for turn in turns] == [
            turns[-1].messages[:n] for n in range(2, 11, 2)
        ]
    (system,) = {turns[0].messages[0]["content"] for turns in scenario.conversations}
    assert script.ruler.count(system) == 500
    asked = {turn.messages[-1]["content"] for turns in scenario.conversations for turn in turns}
    assert len(asked) == 80


def test_questions_are_read_as_people_save_them(tmp_path):
    file = tmp_path / "question.jsonl"
    file.write_bytes('{"turns": ["a", "b"]}\r\n\r\n{"turns": ["c"]}\r\n'.encode("utf-8-sig"))
    assert read_mt_bench(file) == ["a", "b", "c"]
    file.write_text("[]")
    with pytest.raises(BenchError, match="MT-Bench"):
        read_mt_bench(file)


def test_dedup_sends_only_what_leads_to_a_repeated_response():
    def trial(opening, *responses):
        messages = [{"role": "user", "content": opening}, {"role": "assistant", "content": ""}]
        for text in responses:
            messages += [{"role": "tool", "content": text}, {"role": "assistant", "content": ""}]
        return messages

    trials = [trial("a", "x", "y"), trial("b", "z"), trial("a", "x"), trial("c", "", "x", "w")]
    sent = [(turn.messages[-1]["content"], turn.repeats) for turn in turns_of(trials)]
    assert sent == [("a", False), ("x", False), ("c", False), ("", False), ("x", True)]
