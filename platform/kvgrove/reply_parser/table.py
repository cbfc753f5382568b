"""The formats of tool calls and reasoning that kvgrove knows. A new format is a row here."""

# ruff: noqa: RUF001  (DeepSeek's tags have full-width bars)

from msgspec.structs import replace

from kvgrove.reply_parser.formats import CallFormat, ReasoningFormat

_OBJECT = '{"name": "{name}", "arguments": '


def _json_array(name: str, opener: str, closer: str = "", *signs: str) -> CallFormat:
    return CallFormat(
        name=name,
        opener=opener,
        lead="[",
        head=_OBJECT,
        tail="}",
        separator=", ",
        closer=f"]{closer}",
        signs=signs,
    )


def _key_value_tags(name: str, space: str, prefix: str = "", suffix: str = "") -> CallFormat:
    """GLM's tags. Other models put a namespace before or after each tag's name."""
    call, key, value = (prefix + tag + suffix for tag in ("tool_call", "arg_key", "arg_value"))
    return CallFormat(
        name=name,
        opener=f"<{call}>",
        head="{name}" + space,
        closer=f"</{call}>",
        gap=space,
        arguments="tags",
        parameter=f"<{key}>{{key}}</{key}>{space}<{value}>{{value}}</{value}>{space}",
    )


def _in_section(row: CallFormat, section: str, head_end: str = "") -> CallFormat:
    """The same calls, all within one more pair of tags."""
    return replace(
        row,
        opener=f"<{section}>",
        lead="\n",
        head=f"{row.opener}{{name}}{head_end}\n",
        tail=f"{row.closer}\n",
        separator="",
        closer=f"</{section}>",
    )


def _invoke_tags(name: str, section: str, prefix: str = "", attribute: str = "") -> CallFormat:
    invoke, parameter = f"{prefix}invoke", f"{prefix}parameter"
    return CallFormat(
        name=name,
        opener=f"<{section}>",
        lead="\n",
        head=f'<{invoke} name="{{name}}">\n',
        tail=f"</{invoke}>\n",
        separator="",
        closer=f"</{section}>",
        arguments="tags",
        parameter=f'<{parameter} name="{{key}}"{attribute}>{{value}}</{parameter}>\n',
    )


def _dsml(name: str, section: str, prefix: str = "｜DSML｜") -> CallFormat:
    return _invoke_tags(name, prefix + section, prefix, ' string="{is_string}"')


HERMES = CallFormat(
    name="Hermes",
    opener="<tool_call>",
    lead="\n",
    head=_OBJECT,
    tail="}",
    closer="\n</tool_call>",
    gap="\n",
    signs=("<tool_call>",),
)
LLAMA = CallFormat(
    name="Llama 3",
    opener="<|python_tag|>",
    head='{"name": "{name}", "parameters": ',
    tail="}",
    gap=None,
    is_bare=True,
)
MISTRAL_ARRAY = _json_array("Mistral (array)", "[TOOL_CALLS]")
MISTRAL_ARGS = CallFormat(
    name="Mistral",
    opener="[TOOL_CALLS]",
    head="{name}[CALL_ID]{id}[ARGS]",
    other_heads=("{name}[ARGS]",),
)
QWEN_XML = CallFormat(
    name="Qwen XML",
    opener="<tool_call>",
    lead="\n",
    head="<function={name}>\n",
    tail="</function>",
    closer="\n</tool_call>",
    gap="\n",
    arguments="tags",
    parameter="<parameter={key}>\n{value}\n</parameter>\n",
)
GLM_4_5 = _key_value_tags("GLM-4.5", "\n")
GLM_4_7 = _key_value_tags("GLM-4.7", "")
MINIMAX_M2 = _invoke_tags("MiniMax M2", "minimax:tool_call")
GEMMA_4 = CallFormat(
    name="Gemma 4",
    opener="<|tool_call>",
    head="call:{name}",
    closer="<tool_call|>",
    quote='<|"|>',
    end_token="<|tool_response>",
)
HARMONY = CallFormat(
    name="Harmony",
    opener=" to=functions.",
    headers=(
        " to=functions.{name}<|channel|>commentary json<|message|>",
        " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
    ),
    gap=None,
    end_token="<|call|>",
)
MUSE = replace(
    _invoke_tags("Muse", "atem:function_calls", "atem:"),
    headers=(" to={name}<|message|>",),
    gap="<|eom|><|start|>assistant",
)
_DEEPSEEK_V3_1 = CallFormat(
    name="DeepSeek V3.1",
    opener="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    separator="",
    closer="<｜tool▁calls▁end｜>",
)

CALL_FORMATS = (
    HERMES,
    LLAMA,
    MISTRAL_ARRAY,
    MISTRAL_ARGS,
    QWEN_XML,
    GLM_4_5,
    GLM_4_7,
    MINIMAX_M2,
    GEMMA_4,
    HARMONY,
    MUSE,
    _json_array("Granite 3", "<|tool_call|>", "", "<|tool_call|>"),
    _json_array("Apriel", "<tool_calls>", "</tool_calls>"),
    _json_array("Nemotron Nano 2", "<TOOLCALL>", "</TOOLCALL>"),
    replace(_json_array("Apertus", "<|tools_prefix|>", "<|tools_suffix|>"), head='{"{name}": '),
    replace(
        _json_array("Command A", "<|START_ACTION|>"),
        lead="[\n    ",
        head='{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": ',
        separator=",\n    ",
        closer="\n]<|END_ACTION|>",
    ),
    replace(
        _json_array("Command R", "Action:\n```json", "```"),
        lead="\n[",
        head='{"tool_name": "{name}", "parameters": ',
    ),
    CallFormat(
        name="MiniMax M1",
        opener="<tool_calls>",
        lead="\n",
        head=_OBJECT,
        tail="}\n",
        separator="",
        closer="</tool_calls>",
    ),
    CallFormat(name="GigaChat 3.1", opener="<|function_call|>", head=_OBJECT, tail="}", gap=None),
    CallFormat(name="Functionary 3.1", opener="<function=", head="{name}>", closer="</function>"),
    CallFormat(
        name="Inkling",
        headers=("{name}",),
        opener="<|content_invoke_tool_json|>",
        head='{"name": "{name}", "args": ',
        tail="}",
        closer="<|end_message|>",
        gap="<|message_model|>",
    ),
    CallFormat(
        name="Solar Open",
        opener="<|tool_calls|>",
        head="<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",
        tail="<|tool_call:end|>",
        separator="",
        end_token="<|calls|>",
    ),
    CallFormat(
        name="Kimi K2",
        opener="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        separator="",
        closer="<|tool_calls_section_end|>",
    ),
    CallFormat(
        name="Kimi K3",
        opener="<|open|>tools<|sep|>",
        head='<|open|>call tool="{name}" index="{index}"<|sep|>',
        tail="<|close|>call<|sep|>",
        separator="",
        closer="<|close|>tools<|sep|>",
        arguments="tags",
        parameter=(
            '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>'
        ),
    ),
    replace(
        _DEEPSEEK_V3_1,
        name="DeepSeek V3",
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    _DEEPSEEK_V3_1,
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    _dsml("DeepSeek V4.1", "calls", "｜DSML｜ "),
    replace(
        QWEN_XML,
        name="Seed-OSS",
        opener="<seed:tool_call>",
        closer="\n</seed:tool_call>",
        parameter="<parameter={key}>{value}</parameter>\n",
    ),
    _in_section(_key_value_tags("K2 Horizon", "\n", prefix="ifm|"), "ifm|tool_calls"),
    _in_section(
        _key_value_tags("Hunyuan 3", "\n", suffix=":opensource"),
        "tool_calls:opensource",
        "<tool_sep:opensource>",
    ),
    CallFormat(
        name="MiniCPM 5",
        opener="<function name=",
        head='"{name}">',
        closer="</function>",
        gap="\n",
        arguments="tags",
        parameter='<param name="{key}">{value}</param>',
        has_cdata=True,
    ),
    CallFormat(
        name="LFM2",
        opener="<|tool_call_start|>",
        lead="[",
        head="{name}(",
        tail=")",
        separator=", ",
        closer="]<|tool_call_end|>",
        arguments="python",
        parameter="{key}={value}",
        signs=("List of tools: ",),
    ),
)

THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA_4_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
HARMONY_CHANNELS = ReasoningFormat(
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    answer_opener="<|channel|>final<|message|>",
    preamble_opener="<|channel|>commentary<|message|>",
    message_start="<|start|>assistant",
    header_ends=("<|message|>",),
    reasoning_header=r"<\|channel\|>\s*analysis",
)
MUSE_CHANNELS = ReasoningFormat(
    opener=" to=self<|message|>",
    closer="<|eom|>",
    answer_opener=" to=user<|message|>",
    preamble_opener=" to=commentary<|message|>",
    message_start="<|start|>assistant",
    header_ends=("<|message|>",),
    reasoning_header=r"to=self\s*<",
)
_COHERE = ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>")

# The first row that fits a template is taken. Any other pair of tags <x> and </x> that a template
# prints around reasoning needs no row.
REASONING_FORMATS = (
    HARMONY_CHANNELS,
    MUSE_CHANNELS,
    GEMMA_4_THOUGHT,
    ReasoningFormat(  # Solar Open
        opener="<|think|>",
        closer="<|end|>",
        answer_opener="<|content|>",
        message_start="<|begin|>assistant",
        header_ends=("<|think|>", "<|content|>"),
        reasoning_header=r"<\|think\|>",
    ),
    ReasoningFormat(  # Inkling
        opener="<|content_thinking|>",
        closer="<|end_message|>",
        answer_opener="<|content_text|>",
        message_start="<|message_model|>",
        header_ends=("<|content_thinking|>", "<|content_text|>"),
        reasoning_header=r"<\|content_thinking\|>",
    ),
    ReasoningFormat(  # Kimi K3
        opener="<|open|>think<|sep|>",
        closer="<|close|>think<|sep|>",
        answer_opener="<|open|>response<|sep|>",
        answer_closers=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    replace(_COHERE, answer_opener="<|START_TEXT|>", answer_closers=("<|END_TEXT|>",)),
    replace(_COHERE, answer_opener="<|START_RESPONSE|>", answer_closers=("<|END_RESPONSE|>",)),
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ReasoningFormat(  # Apriel
        opener="Here are my reasoning steps:",
        closer="[BEGIN FINAL RESPONSE]",
        answer_closers=("[END FINAL RESPONSE]",),
    ),
    THINK,
    MISTRAL_THINK,
)
# Granite 3's template asks for these tags in its system prompt, and prints none of them.
GRANITE_THINK = replace(THINK, answer_opener="<response>", answer_closers=("</response>",))
