"""The bounds on one request. docs/api.md states them."""

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True):
    body_bytes: int = 16 * 1024 * 1024
    model_name_chars: int = 1024
    messages: int = 16_384  # a dialect checks this before it translates them
    choices: int = 128  # `n`
    prompts: int = 1024
    sequences: int = 1024  # prompts times `n`
    stop_strings: int = 64
    stop_chars: int = 1024
    stop_token_ids: int = 1024
    top_logprobs: int = 20
    cache_salt_chars: int = 1024
    keep_alive_seconds: float = 1.0
    # How long a client may send none of its body, or read none of its stream.
    stall_seconds: float = 30.0
    # Tokens and their alternatives that may wait for a reader whose socket is full.
    backlog_tokens: int = 16_384
    queued_requests: int = 1024
    deadline_seconds: float = 3600.0
    records_per_tenant: int = 1000
