"""How long a request may get, and how to say why."""

from typing import NamedTuple

from kvgrove.protocol import ModelInfo


class ContextLimit(NamedTuple):
    tokens: int  # prompt and output together
    statement: str  # opens a refusal; it has no full stop


def model_limit(info: ModelInfo) -> ContextLimit:
    statement = f"This model's maximum context length is {info.max_model_len} tokens"
    if info.capacity_tokens < info.max_model_len:
        statement = (
            f"This server's maximum context length is {info.capacity_tokens} tokens, the size of "
            f"its KV cache pool (--kv-cache-tokens); the model allows {info.max_model_len}"
        )
    return ContextLimit(info.context_tokens, statement)
