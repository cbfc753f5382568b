"""Small templates with the habits of the real ones, and chats to put through them."""

import json

from kvgrove.prompts.conversation import Conversation, Message, Tool, ToolCall
from kvgrove.prompts.renderer import Renderer
from tests.vocabularies import CHATML, save_tokenizer

# Prints everything where it stands.
PLAIN = """
{%- if tools %}<|im_start|>tools{% for t in tools %} {{ t | tojson }}{% endfor %}<|im_end|>
{%- endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}|{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}({{ c.function.name }} {{ c.function.arguments | tojson }})
{%- endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ mood }}assistant:{% endif %}"""
# Trims texts, escapes responses, indents tools and takes one call a turn.
ESCAPING = """
{%- for t in tools or [] %}{{ t | tojson(indent=4) }}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}:
{%- if 'tool_calls' in m %}
{%- if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}
{{- m.tool_calls[0].function | tojson }}
{%- elif m.role == 'tool' %}{{ m.content | tojson }}
{%- else %}{{ m.content | trim }}{% endif %}<|im_end|>{% endfor %}"""
# Wants turns in alternation and ids of nine characters, and moves tools to the last user turn.
STRICT = """
{%- set spoken = messages | rejectattr('role', 'in', ['system', 'tool'])
    | rejectattr('tool_calls') | list %}
{%- for m in spoken %}{% if (m.role == 'user') != (loop.index is odd) %}
{{- raise_exception('alternate') }}{% endif %}{% endfor %}
{%- set users = messages | selectattr('role', 'eq', 'user') | list %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}
{%- if tools and users and m == users[-1] %}<s>{{ tools | tojson }}{% endif %}
{%- for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}
{%- if id | length != 9 or not id.isalnum() %}{{ raise_exception('id') }}{% endif %}#{{ id }}
{%- endfor %}<|im_start|>{{ m.role }}:{{ m.content }}
{%- for c in m.tool_calls %}({{ c.function.name }}
{%- for key, value in c.function.arguments.items() %} {{ key }}={{ value }}{% endfor %})
{%- endfor %}</s>{% endfor %}"""
# Frames tools, calls and results with tags, and prints reasoning only after the last question.
TAGGED = """
{%- set asked = namespace(at=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}<|im_start|><tools>{% for t in tools %}<type>{{ t | tojson }}</type>{% endfor -%}
</tools><|im_end|>{% endif %}
{%- for m in messages %}
{%- if m.role == 'tool' %}<tool_response>{{ m.name }}:{{ m.content }}</tool_response>
{%- else %}<|im_start|>{{ m.role }}:
{%- if m.reasoning and loop.index > asked.at %}<think>{{ m.reasoning }}</think>{% endif %}
{{- (m.content.split('</think>')[-1] if m.role == 'assistant' else m.content)
    | replace('/quiet', '') }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ mood }}assistant:
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
# Opens each reply's reasoning, and prints a think block only in the turns after the last question.
THINKING = """
{%- set asked = namespace(at=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + '\\n' }}
{%- if m.role == 'assistant' and loop.index > asked.at %}<think>{{ m.reasoning }}</think>{% endif %}
{{- m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}<think>
{%- if enable_thinking is false %}</think>{% endif %}{% endif %}"""
TEMPLATES = {"plain": PLAIN, "escaping": ESCAPING, "strict": STRICT, "toolless": CHATML}

CITY = {"type": "object", "properties": {"city": {"type": "string"}, "at": {"type": "number"}}}
TOOLS = (Tool("weather", "The weather, é.", CITY), Tool("clock", "The time.", CITY))


def renderer_for(folder, template, style="byte_level"):
    save_tokenizer(folder, style, chat_template=template)
    return Renderer(folder)


def render_text(renderer, conversation):
    """The prompt as text, with its special tokens spelt out."""
    texts = []
    renderer.render(conversation, b"", False, check_length=texts.append)
    return texts[-1]


def tool_loop(arguments='{"city": "Oslo", "at": 7}', response='{"sky": "grey"}', call_id="call_1"):
    messages = [
        Message("system", "Be brief."),
        Message("user", "Rain?"),
        Message("assistant", "", (ToolCall(call_id, "weather", arguments),)),
        Message("tool", response, tool_call_id=call_id),
    ]
    return Conversation(messages, TOOLS)


def from_openai(messages, tools=()):
    def message(given):
        calls = tuple(
            ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in given.get("tool_calls") or ()
        )
        names = given.get("tool_call_id", ""), given.get("name", "")
        reasoning = given.get("reasoning_content", "")
        return Message(given["role"], given["content"] or "", calls, *names, reasoning)

    tools = tuple(Tool(tool["function"]["name"], original=tool) for tool in tools)
    return Conversation([message(each) for each in messages], tools)


def for_transformers(messages):
    """It takes arguments as objects, and no null content."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            call["function"] = {"name": name, "arguments": json.loads(arguments)}
    return messages


def span_texts(renderer, rendered):
    return {
        (span.kind, span.index): renderer.decode(rendered.token_ids[span.start : span.stop])
        for span in rendered.spans
    }
