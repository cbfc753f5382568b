"""How a request's prompts use the cache, from what it asks and what its tenant is allowed."""

import secrets
from collections.abc import Iterator

from kvgrove.gateway.request import InferenceRequest, Prompt
from kvgrove.prompts.conversation import Conversation, Rendered
from kvgrove.protocol import Caching, PromptLease, Segment
from kvgrove_tenants.directory.config import TenantConfig

# A client's earlier markers are covered by its later ones, unless they last longer.
_LEASES = 4


def caching_for(
    request: InferenceRequest, prompt: Prompt, rendered: Rendered, config: TenantConfig
) -> Caching:
    blends = config.tool_response_reuse == "blend"
    leases: list[PromptLease] = []
    for tokens, seconds in sorted(_markers(request, prompt, rendered), reverse=True):
        seconds = min(seconds, config.max_lease_seconds)
        if len(leases) < _LEASES and seconds > (leases[-1].seconds if leases else 0):
            leases.append(PromptLease(tokens, seconds))
    return Caching(
        salt=request.cache_salt,
        session_id=request.session_id,
        store=request.cache_store,
        group=secrets.token_hex(16) if request.n > 1 else "",
        leases=tuple(leases),
        pin=request.pin,
        blends=blends,
        segments=tuple(_tool_responses(prompt, rendered)) if blends else (),
        blend_recompute_fraction=config.blend_recompute_fraction,
    )


def _markers(
    request: InferenceRequest, prompt: Prompt, rendered: Rendered
) -> Iterator[tuple[int, float]]:
    """A marker on something that has no span stands at the end of the prompt."""
    whole_tokens = len(rendered.token_ids)
    if request.lease_seconds is not None:
        yield whole_tokens, request.lease_seconds
    if not isinstance(prompt, Conversation):
        return
    stops = {span.index: span.stop for span in rendered.spans if span.kind == "message"}
    tools_stop = max((span.stop for span in rendered.spans if span.kind == "tool"), default=0)
    for tool in prompt.tools:
        if tool.lease_seconds is not None:
            yield tools_stop or whole_tokens, tool.lease_seconds
    for index, message in enumerate(prompt.messages):
        if message.lease_seconds is not None:
            yield stops.get(index, whole_tokens), message.lease_seconds


def _tool_responses(prompt: Prompt, rendered: Rendered) -> Iterator[Segment]:
    if isinstance(prompt, Conversation):
        for span in rendered.spans:
            if span.kind == "message" and prompt.messages[span.index].role == "tool":
                yield Segment(span.start, span.stop)
