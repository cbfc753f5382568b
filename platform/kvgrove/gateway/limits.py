"""The bounds on connections and on requests. docs/reference/limits.md states them."""

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True):
    connections: int = 16_384
    header_bytes: int = 64 * 1024  # the request line and the headers; trailers have as much
    headers: int = 128  # trailers included
    url_bytes: int = 16 * 1024
    query_parameters: int = 128
    pipelined_requests: int = 16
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
    # A route that only counts goes past the context, for a prompt that is within both of these.
    counted_tokens: int = 2**19
    counted_bytes: int = 2**20
    # All choices of a reply that is kept whole until its end.
    reply_tokens: int = 2**21
    reply_logprobs: int = 2**19  # one for each token, and one for each of its alternatives
    echoed_chars: int = 2**25  # the prompts' characters, times `n`
    stop_strings: int = 64
    stop_chars: int = 1024
    stop_token_ids: int = 1024
    logit_biases: int = 1024  # the torch sampler walks them at every step
    top_logprobs: int = 20
    cache_salt_chars: int = 1024
    session_id_chars: int = 256
    end_user_chars: int = 1024

    small_body_bytes: int = 64 * 1024  # past this, a refusal counts as a request
    large_body_bytes: int = 1024 * 1024  # past this, so does a refusal by a quota
    upload_bytes: int = 64 * 1024 * 1024  # for the small bodies together, and again for the rest
    unread_reply_bytes: int = 256 * 1024 * 1024
    queued_requests: int = 1024
    queued_choices_per_request: int = 64  # on average; each is a sequence in the worker's memory
    queued_tokens: int = 2**26
    running_management_calls: int = 4  # of one tenant
    open_management_calls: int = 1024  # of one tenant, with those that wait

    deadline_seconds: float = 3600.0
    keep_alive_seconds: float = 1.0
    # How long a client may take over its headers, send none of its body, or read none of a reply.
    stall_seconds: float = 30.0
    # How much longer a stalled stream's connection stays open, for its client to read the error.
    stalled_stream_seconds: float = 30.0
    # Longer than clients and load balancers keep an idle connection, so that they close it first
    # and never send a request into one that is closing.
    idle_seconds: int = 75
    # After `stall_seconds`, a body must have kept up this pace.
    upload_bytes_per_second: int = 16 * 1024
    # Tokens and their alternatives that may wait for a reader whose socket is full.
    backlog_tokens: int = 16_384
    # How long a shutdown waits for the worker to account for what was cancelled.
    last_step_seconds: float = 3.0
    records_per_tenant: int = 1000
    stored_response_bytes: int = 64 * 2**30  # of all tenants together
