"""How a request's prompts use the cache, from what it asks and what its tenant is allowed."""

import secrets
from collections.abc import Iterator

from msgspec.structs import replace

from kvgrove.gateway.request import InferenceRequest, Prompt, WarmupPrefix
from kvgrove.prompts.conversation import Conversation, Rendered
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import Caching, ModelInfo, PromptLease, Segment
from kvgrove_tenants.directory.config import TenantConfig

# A client's earlier markers are covered by its later ones, unless they last longer.
_LEASES = 4
# The last markers that get a snapshot. Anthropic's API allows as many.
_MARKED_SNAPSHOTS = 4


def caching_for(
    request: InferenceRequest,
    prompt: Prompt,
    rendered: Rendered,
    config: TenantConfig,
    info: ModelInfo,
) -> Caching:
    # A tenant may have been set to blend while the server had another model.
    blends = config.tool_response_reuse == "blend" and info.state is None
    return Caching(
        salt=request.cache_salt,
        session_id=request.session_id,
        store=request.cache_store,
        group=secrets.token_hex(16) if request.n > 1 else "",
        leases=_leases(_markers(request, prompt, rendered), config),
        pin=request.pin,
        blends=blends,
        segments=tuple(_tool_responses(prompt, rendered)) if blends else (),
        blend_recompute_fraction=config.blend_recompute_fraction,
    )


def with_snapshots(
    caching: Caching,
    request: InferenceRequest,
    prompt: Prompt,
    rendered: Rendered,
    renderer: Renderer,
    tenant_id: str,
) -> Caching:
    """For a model that has state: name the prompt's forks, and end each lease at its fork."""
    if not caching.store or not isinstance(prompt, Conversation | WarmupPrefix):
        return caching
    whole_tokens = len(rendered.token_ids)
    if isinstance(prompt, WarmupPrefix):
        forks = renderer.forks(prompt.conversation, rendered, tenant_id)
        named = [forks.after_tools(), forks.after_system(), whole_tokens]
        return replace(caching, snapshots=tuple(sorted(set(filter(None, named)))))

    forks = renderer.forks(prompt, rendered, tenant_id)
    stops = {tokens for tokens, _ in _markers(request, prompt, rendered)}
    stops = {*sorted(stops)[-_MARKED_SNAPSHOTS:], *(lease.tokens for lease in caching.leases)}
    marked = {stop: forks.after_marker(stop) for stop in stops if stop < whole_tokens}
    named = [forks.after_tools(), forks.after_system(), forks.next_question(), forks.next_turn()]
    # A prompt's last token is always computed.
    positions = {min(each, whole_tokens - 1) for each in (*named, *marked.values()) if each}
    leases = (
        PromptLease(marked.get(lease.tokens, lease.tokens), lease.seconds)
        for lease in caching.leases
    )
    return replace(caching, snapshots=tuple(sorted(positions - {0})), leases=tuple(leases))


def _leases(markers: Iterator[tuple[int, float]], config: TenantConfig) -> tuple[PromptLease, ...]:
    leases: list[PromptLease] = []
    for tokens, seconds in sorted(markers, reverse=True):
        seconds = min(seconds, config.max_lease_seconds)
        if len(leases) < _LEASES and seconds > (leases[-1].seconds if leases else 0):
            leases.append(PromptLease(tokens, seconds))
    return tuple(leases)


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
