"""The bounds on one request, and on all that wait. docs/api.md states them."""

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True):
    body_bytes: int = 16 * 1024 * 1024
    # Decoding holds the interpreter's lock, so these bound how long a body can delay a stream.
    json_depth: int = 64
    json_values: int = 2**21
    json_objects: int = 2**18  # objects, arrays and strings, keys included
    model_name_chars: int = 1024
    messages: int = 16_384  # a dialect checks this before it translates them
    tools: int = 1024
    tool_name_chars: int = 256
    grammar_chars: int = 512 * 1024  # the schemas that one request has enforced
    choices: int = 128  # `n`
    prompts: int = 1024
    sequences: int = 1024  # prompts times `n`
    submitted_tokens: int = 2**24  # prompt tokens, stop characters and biases, times `n`
    counted_tokens: int = 2**19  # by a route that only counts
    stop_strings: int = 64
    stop_chars: int = 1024
    stop_token_ids: int = 1024
    logit_biases: int = 1024  # the sampler walks them at every step
    top_logprobs: int = 20
    cache_salt_chars: int = 1024
    session_id_chars: int = 256
    end_user_chars: int = 1024

    small_body_bytes: int = 64 * 1024
    upload_bytes: int = 64 * 1024 * 1024  # for the small bodies together, and again for the rest
    queued_requests: int = 1024
    queued_choices_per_request: int = 64  # on average; each is a sequence in the worker's memory
    queued_tokens: int = 2**26

    deadline_seconds: float = 3600.0
    keep_alive_seconds: float = 1.0
    # How long a client may send none of its body, or read none of its stream.
    stall_seconds: float = 30.0
    # After `stall_seconds`, a body must have kept up this pace.
    upload_bytes_per_second: int = 16 * 1024
    # Tokens and their alternatives that may wait for a reader whose socket is full.
    backlog_tokens: int = 16_384
    # How long a shutdown waits for the worker to account for what was cancelled.
    last_step_seconds: float = 3.0
    records_per_tenant: int = 1000
