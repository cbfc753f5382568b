"""Makes a server's tiny model say given text, whatever the dialect.

Start the server with `env=SCRIPTED`, and put `say(...)` anywhere in a message.
"""

import json
import os
import re
from functools import lru_cache
from pathlib import Path

_PATHS = [Path(__file__).with_name("scripted_site"), Path(__file__).parent.parent]
SCRIPTED = {
    "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, _PATHS), os.getenv("PYTHONPATH")]))
}


def say(*replies):
    """The first assistant turn after this cue is `replies[0]`, the next `replies[1]`, and so on.

    The last cue counts. A grammar still overrules it. A long reply needs `(text, times)` pairs in
    a list, since the cue is a part of the prompt.
    """
    return f" SAY{json.dumps(replies).encode().hex()}. "


def _script(prompt):
    cues = list(re.finditer(r"SAY([0-9a-f]+)\.", prompt))
    if not cues:
        return None
    replies = json.loads(bytes.fromhex(cues[-1][1]))
    turn = prompt.count("<|im_start|>assistant", cues[-1].end()) - 1
    reply = replies[min(max(turn, 0), len(replies) - 1)]
    return reply if isinstance(reply, str) else "".join(text * times for text, times in reply)


def _next_token(script, output, tokenizer):
    """If the engine closed the reasoning early, the script goes on after its own closing tag."""
    at = len(output)
    if output != script[:at]:
        closer = tokenizer.encode("</think>").ids
        own, forced = _end_of(closer, script), _end_of(closer, output)
        if own and forced:
            at += own - forced
    return script[min(at, len(script) - 1)]


def _end_of(part, token_ids):
    ends = range(len(part), len(token_ids) + 1)
    return next((end for end in ends if token_ids[end - len(part) : end] == part), 0)


def _follow_scripts(model_folder):
    """A row processor for `load_engine`, which biases each row toward its script's next token."""
    from msgspec.structs import replace

    from kvgrove.engine.sampling.inputs import SamplingRow
    from kvgrove.models.folder.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(Path(model_folder))

    @lru_cache(maxsize=256)
    def script_of(prompt):
        text = _script(tokenizer.decode(list(prompt), skip_special_tokens=False))
        return None if text is None else tokenizer.encode(text + "<|im_end|>").ids

    def steered(row):
        if (script := script_of(tuple(row.tokens[: row.prompt_tokens]))) is None:
            return row
        token_id = _next_token(script, [*row.tokens[row.prompt_tokens :], *row.draft], tokenizer)
        sampling = replace(row.sampling, logit_bias={token_id: 1e4})
        return SamplingRow(sampling, row.tokens, row.prompt_tokens, row.allowed, row.draft)

    return lambda rows: [steered(row) for row in rows]


def run_scripted_worker(link):
    from kvgrove.worker.core import run_worker
    from kvgrove.worker.loading import load_engine

    def load(settings, *ranks):
        return load_engine(settings, *ranks, process_rows=_follow_scripts(settings.model_folder))

    run_worker(link, load)
