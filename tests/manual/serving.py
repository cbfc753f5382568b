"""The server that the manual's examples talk to: a first start, with a model that answers them."""

from contextlib import contextmanager

from tests.scripted import SCRIPTED, say
from tests.serving import serve
from tests.tiny import CHAT_TEMPLATE

ANSWER = "It is dry."
_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Lima"}}\n</tool_call>'
# The examples have no cues, so the template adds them.
_TEMPLATE = (
    "{% if 'raining' in messages | map(attribute='content') | join %}"
    + say(_CALL, ANSWER)
    + "{% else %}"
    + say("Hello.")
    + "{% endif %}"
    + CHAT_TEMPLATE
)


@contextmanager
def serve_examples(tiny_model, folder):
    flags = ["--chat-template", _TEMPLATE, "--kv-cache-tokens", 16384, "--disk-cache-gb", 0.1]
    flags += ["--served-model-name", "local"]
    with serve(tiny_model, folder, *flags, env={**SCRIPTED, "KVGROVE_ADMIN_KEY": ""}) as server:
        yield server
        assert "Traceback" not in server.log()
