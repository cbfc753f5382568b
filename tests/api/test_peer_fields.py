"""Our request fields against those of vLLM, SGLang, llama.cpp's server and the two SDKs.

The servers' fields are listed here. The SDKs' are read from the installed packages, so a field that
a new version adds fails a test until it is placed.
"""

import json

import pytest
from anthropic.types.beta import message_create_params as anthropic_messages
from openai.types import completion_create_params as openai_completions
from openai.types.chat import completion_create_params as openai_chat
from openai.types.responses import input_token_count_params as openai_count
from openai.types.responses import response_create_params as openai_responses

from kvgrove.api.anthropic.body import MessagesBody
from kvgrove.api.openai.chat import ChatBody
from kvgrove.api.openai.completions import CompletionBody
from kvgrove.api.openai.responses.body import ResponseBody
from kvgrove.gateway.refusal import Refusal
from tests.api.calls import HELLO
from tests.api.dialects import CONVERSATIONS, PATHS, translated

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
OTHER_SCHEMA = {"type": "array"}

# A field, a value that changes the reply where the field is at home, and values that do not.
PEER_FIELDS = [
    # OpenAI
    ("audio", {"voice": "alloy", "format": "wav"}),
    ("background", True, False),
    ("best_of", 2, 1),
    ("conversation", "conv_1"),
    ("echo", True, False),
    ("frequency_penalty", 0.5, 0),
    ("instructions", "Be brief.", ""),
    ("logit_bias", {"5": 1}, {}),
    ("modalities", ["text", "audio"], ["text"]),
    ("moderation", {"model": "omni-moderation-latest"}),
    ("n", 2, 1),
    ("personality", "friendly"),
    ("presence_penalty", 0.5, 0),
    ("seed", 7),
    ("stop", ["x"], []),
    ("suffix", "end", ""),
    ("temperature", 0.5),
    ("top_logprobs", 2, 0),
    ("top_p", 0.5),
    ("web_search_options", {}),
    # Anthropic
    ("compaction", {"type": "summarize"}),
    ("container", "container_1"),
    ("mcp_servers", [{"type": "url", "name": "a"}], []),
    ("stop_sequences", ["x"], []),
    ("system", "Be brief.", ""),
    ("thread", {"type": "new"}),
    # vLLM
    ("add_generation_prompt", False, True),
    ("allowed_token_ids", [5]),
    ("bad_words", ["x"], []),
    ("chat_template", "{{ messages }}"),
    ("continue_final_message", True, False),
    ("documents", [{"text": "x"}], []),
    ("guided_choice", ["a", "b"]),
    ("guided_grammar", 'root ::= "a"'),
    ("guided_json", SCHEMA),
    ("guided_regex", "a+"),
    ("ignore_eos", True, False),
    ("include_stop_str_in_output", True, False),
    ("length_penalty", 2.0, 1.0),
    ("logits_processors", ["a.b"], []),
    ("logprob_token_ids", [5]),
    ("min_p", 0.1),
    ("min_tokens", 4, 0),
    ("previous_input_messages", HELLO),
    ("prompt_embeds", "AAAA"),
    ("prompt_logprobs", 0),
    ("repetition_detection", {"max_pattern_size": 4}),
    ("repetition_penalty", 1.1),
    ("response_format", {"type": "json_object"}, {"type": "text"}),
    ("return_prompt_text", True, False),
    ("return_token_ids", True, False),
    ("return_tokens_as_token_ids", True, False),
    ("skip_special_tokens", False, True),
    ("spaces_between_special_tokens", False, True),
    ("stop_token_ids", [5], []),
    ("structured_outputs", {"json": SCHEMA}, {}),
    ("structured_outputs", {"json_object": True}),
    *(("structured_outputs", {kind: "a"}) for kind in ("regex", "choice", "grammar")),
    ("thinking_token_budget", 16, -1),
    ("top_k", 5),
    ("truncate_prompt_tokens", 8),
    ("use_beam_search", True, False),
    ("vllm_xargs", {"a": 1}, {}),
    ("watermarking", True, False),
    # SGLang
    ("custom_logit_processor", "x"),
    ("ebnf", 'root ::= "a"'),
    ("input_ids", [5]),
    ("json_schema", json.dumps(SCHEMA)),
    ("lora_path", "adapter"),
    ("no_stop_trim", True, False),
    ("regex", "a+"),
    ("return_hidden_states", True, False),
    ("return_routed_experts", True, False),
    ("separate_reasoning", False, True),
    ("session_params", {"id": "a"}),
    ("stop_regex", "a+"),
    ("stream_reasoning", False, True),
    ("task", "title"),
    ("watermark", {"enabled": True}, {"enabled": False}),
    # llama.cpp
    ("adaptive_target", 0.5, -1.0),
    ("dry_multiplier", 0.8, 0.0),
    ("dynatemp_range", 0.5, 0.0),
    ("grammar", 'root ::= "a"', ""),
    ("json_schema", SCHEMA),
    ("logit_bias", [[5, 1.0]], []),
    ("lora", [{"id": 0, "scale": 1}], []),
    ("min_keep", 5, 0),
    ("mirostat", 2, 0),
    ("n_cmpl", 2, 1),
    ("n_indent", 4, 0),
    ("n_probs", 5, 0),
    ("no_repeat_ngram_size", 3, 0),
    ("num_beams", 4, 1),
    ("post_sampling_probs", True, False),
    ("reasoning_budget_message", "Time is up.", ""),
    ("reasoning_budget_tokens", 16, -1),
    ("reasoning_format", "none", "auto", "deepseek"),
    ("repeat_penalty", 1.1),
    ("response_fields", ["content"], []),
    ("samplers", ["top_k"]),
    ("t_max_predict_ms", 500, -1),
    ("thinking_budget_tokens", 16, -1),
    ("top_n_sigma", 1.0, -1.0),
    ("typical_p", 0.9, 1.0),
    ("xtc_probability", 0.5, 0.0),
]
# These need a chat template, which a completion does not use.
CONVERSATION_FIELDS = [
    ("chat_template_kwargs", {"style": "brief"}, {}),
    ("enable_thinking", False),
    ("reasoning", {"context": "all_turns"}, {"context": "auto"}, {}),
    ("reasoning", {"effort": "low"}),
    ("reasoning", {"enabled": False}),
    ("reasoning", {"experimental": {"persistent": {"deadline": "24h"}}}),
    ("reasoning", {"max_tokens": 16}),
    ("reasoning", {"mode": "pro"}, {"mode": "standard"}),
    ("reasoning_effort", "none"),
    ("text", {"verbosity": "low"}, {}),
    ("thinking", {"type": "disabled"}),
    ("verbosity", "low", "medium"),
    ("output_config", {"effort": "low"}, {}),
    ("output_config", {"task_budget": {"type": "tokens", "total": 9000}}),
]
# They choose a tier or a region, label a request, tune a refused field, or are hints for speed.
SDK_FIELDS_THAT_CHANGE_NO_REPLY = {
    *("service_tier", "speed", "inference_geo", "storage_routing", "server_timeout_minutes"),
    *("metadata", "store", "user_profile_id", "workspace_id", "billing_policy", "betas"),
    *("access_programs", "fallbacks", "fallback_credit_token", "background_options", "image"),
    *("prediction", "prompt_cache_key"),
    "truncation",  # it would act only on a prompt that is refused as too long
}


def outcome(dialect, **fields):
    try:
        return translated(dialect, **fields)
    except Refusal as refusal:
        return refusal


@pytest.mark.parametrize(
    ("dialect", "rows"),
    [*((each, PEER_FIELDS) for each in PATHS), *((c, CONVERSATION_FIELDS) for c in CONVERSATIONS)],
)
def test_each_field_is_honoured_or_refused_by_name_and_its_neutral_values_pass(dialect, rows):
    plain = translated(dialect)
    for field, changing, *neutral in rows:
        for value in (None, *neutral):
            assert translated(dialect, **{field: value}) == plain, (field, value)
        found = outcome(dialect, **{field: changing})
        assert found != plain, f"{field} is ignored"
        if isinstance(found, Refusal):
            assert found.param.startswith(field)
            assert f"`{field}" in found.message


@pytest.mark.parametrize(
    ("dialect", "shape", "sdk_type"),
    [
        ("chat", ChatBody, openai_chat.CompletionCreateParamsBase),
        ("completions", CompletionBody, openai_completions.CompletionCreateParamsBase),
        ("messages", MessagesBody, anthropic_messages.MessageCreateParamsBase),
        ("responses", ResponseBody, openai_responses.ResponseCreateParamsBase),
        ("responses", ResponseBody, openai_count.InputTokenCountParams),
    ],
)
def test_every_field_of_the_sdks_is_read_or_refused(dialect, shape, sdk_type):
    unread = sdk_type.__annotations__.keys() - {*shape.__struct_fields__}
    for field in unread - SDK_FIELDS_THAT_CHANGE_NO_REPLY:
        with pytest.raises(Refusal, match=f"`{field}` is not supported"):
            translated(dialect, **{field: "anything"})


SCHEMA_PLACES = [
    {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    {"type": "json_schema", "json_schema": SCHEMA},
    {"type": "json_schema", "json_schema": {"name": "a", "strict": True, **SCHEMA}},
    {"type": "json_schema", "schema": SCHEMA},
    {"type": "json_object", "schema": SCHEMA},
    {"type": "json_object", "json_schema": {"schema": SCHEMA}},
    {"type": "json_object", "json_schema": SCHEMA},
    {"schema": SCHEMA},
]


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        *(("chat", {"response_format": each}) for each in SCHEMA_PLACES),
        *(("responses", {"text": {"format": each}}) for each in SCHEMA_PLACES),
        *((dialect, {"json_schema": SCHEMA}) for dialect in CONVERSATIONS),
        ("chat", {"json_schema": {"name": "a", "schema": SCHEMA}}),
        ("chat", {"json_schema": SCHEMA, "response_format": {"type": "json_object"}}),
        ("chat", {"guided_json": json.dumps(SCHEMA)}),
        ("messages", {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": False}}),
    ],
)
def test_a_schema_holds_wherever_a_client_puts_it(dialect, fields):
    assert translated(dialect, **fields).prompts[0].json_format.schema == SCHEMA


@pytest.mark.parametrize("strict", [False, True])
def test_a_schema_is_strict_if_the_client_says_so(strict):
    wrapped = {"name": "a", "schema": SCHEMA, "strict": strict}
    for request in (
        translated("chat", response_format={"type": "json_schema", "json_schema": wrapped}),
        translated("responses", text={"format": {"type": "json_schema", **wrapped}}),
    ):
        assert request.prompts[0].json_format.strict is strict


@pytest.mark.parametrize("dialect", CONVERSATIONS)
@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 16},
        {"thinking_budget_tokens": 16.0},
        {"reasoning_budget_tokens": 16, "thinking_budget": 99},
        {"thinking": {"type": "enabled", "budget_tokens": 16.0}},
        {"reasoning": {"max_tokens": 16}},
    ],
)
def test_each_spelling_of_the_reasoning_budget_sets_it(dialect, fields):
    assert translated(dialect, **fields).options.thinking_token_budget == 16


@pytest.mark.parametrize("dialect", ["chat", "completions", "responses"])
def test_each_spelling_of_the_output_limit_sets_it(dialect):
    for field in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"):
        request = translated(dialect, **{field: 5})
        assert (request.options.max_tokens, request.spelt("max_tokens")) == (5, field)
    assert translated(dialect, n_predict=-1).options.max_tokens is None


def test_the_effort_reaches_the_template_under_the_names_that_templates_read():
    def variables(dialect, **fields):
        return translated(dialect, **fields).prompts[0].template_kwargs

    low = {"enable_thinking": True, "thinking": True, "reasoning_effort": "low"}
    assert variables("chat", reasoning_effort="low") == low
    assert variables("responses", reasoning={"effort": "low"}) == low
    assert variables("chat", reasoning_effort="none") == dict.fromkeys([*low][:2], False)
    assert variables("messages", output_config={"effort": "low"}) == {"reasoning_effort": "low"}


def test_verbosity_ends_the_first_message_so_that_later_turns_extend_the_prompt():
    turns = [*HELLO, {"role": "assistant", "content": "Hi."}, {"role": "user", "content": "Why?"}]
    (conversation,) = translated("chat", messages=turns, verbosity="low").prompts
    first = "Hello, world!\n\nKeep your answers brief."
    assert [each.content for each in conversation.messages] == [first, "Hi.", "Why?"]


def test_a_last_message_marked_as_a_prefix_is_continued():
    turns = [*HELLO, {"role": "assistant", "content": "Well,", "prefix": True}]
    assert translated("chat", messages=turns).prompts[0].continues_last


BY_PROGRAM = {"name": "f", "allowed_callers": ["programmatic"]}


@pytest.mark.parametrize(
    ("dialect", "fields", "param"),
    [
        ("chat", {"messages": [{**HELLO[0], "tools": [{}]}]}, "messages[0].tools"),
        ("chat", {"messages": [{**HELLO[0], "prefix": True}]}, "messages[0].prefix"),
        ("chat", {"json_schema": SCHEMA, "guided_json": OTHER_SCHEMA}, "guided_json"),
        ("chat", {"json_schema": "{"}, "json_schema"),
        ("chat", {"json_schema": "[" * 100_000}, "json_schema"),
        ("chat", {"json_schema": {"name": "a", "parameters": SCHEMA}}, "json_schema"),
        ("chat", {"response_format": {"type": "text", "schema": SCHEMA}}, "response_format.type"),
        ("chat", {"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ("chat", {"thinking_token_budget": -2}, "thinking_token_budget"),
        ("chat", {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ("messages", {"tools": [BY_PROGRAM]}, "tools[0].allowed_callers"),
        ("responses", {"tools": [{"type": "function", **BY_PROGRAM}]}, "tools[0].allowed_callers"),
    ],
)
def test_nested_and_conflicting_fields_are_refused_by_their_path(dialect, fields, param):
    with pytest.raises(Refusal) as caught:
        translated(dialect, **fields)
    assert caught.value.param == param
