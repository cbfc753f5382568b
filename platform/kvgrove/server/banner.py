"""What the operator reads as the server gets ready."""

import json
import shlex

from kvgrove.protocol import ModelInfo
from kvgrove.settings import Settings
from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.directory.store import FirstKeys

_NAMED_TENANTS = 3


def loaded(settings: Settings, info: ModelInfo, url: str, keys: FirstKeys) -> str:
    ranks = info.tensor_parallel_size
    split = f", the first of {ranks} tensor-parallel ranks" if ranks > 1 else ""
    kv_type = "" if info.kv_cache_dtype == "auto" else f" in {info.kv_cache_dtype}"
    formats = [name for name in (*info.quantized_as, info.quantization) if name != "none"]
    matrices = f" with {' and '.join(formats)} matrices" if formats else ""
    lines = [
        f"Model:    {settings.model} ({info.architecture}, {info.dtype}{matrices})",
        f"Hash:     {info.fingerprint}",
        f"Kernels:  {info.kernels} on {info.device}{split}",
        f"KV pool:  {info.capacity_tokens:,} tokens{kv_type}, "
        f"up to {info.context_tokens:,} a request",
    ]
    if settings.replicas > 1:
        lines.append(f"Replicas: {settings.replicas}, each with such a pool")
    if settings.prefill_replicas:
        lines.append(
            f"Prefill:  {settings.prefill_replicas} of them, for prompts with "
            f"{settings.min_remote_prefill_tokens:,} or more uncached tokens"
        )
    lines.append(f"Console:  {url}/console")
    if settings.served_model_name:
        lines.append(f"Names:    {', '.join(settings.served_model_name)}")
    lines += [f"Note:     {note}" for note in info.notes]
    if keys.admin_key or keys.tenant_key:
        lines += ["", "Save these now. Only their hashes are stored, so they are shown once."]
        if keys.admin_key:
            lines.append(f"  Admin key:             {keys.admin_key}")
        if keys.tenant_key:
            lines.append(f"  Default tenant's key:  {keys.tenant_key}")
            lines += ["", _curl_line(settings, url, keys.tenant_key)]
        lines.append("")
    return "\n".join(lines)


def tenants_without_limits(directory: TenantDirectory) -> str | None:
    """A note on the active tenants that have none of the quotas, if there are any."""
    names = []
    for tenant_id, name in directory.tenant_names().items():
        config = directory.tenant_config(tenant_id)
        if config is None or config.suspended:
            continue
        if all(getattr(config, quota) is None for quota in Quota.__struct_fields__):
            names.append(name)
    if not names:
        return None
    subject = "1 tenant has" if len(names) == 1 else f"{len(names):,} tenants have"
    listed = ", ".join(repr(name) for name in sorted(names)[:_NAMED_TENANTS])
    if len(names) > _NAMED_TENANTS:
        listed += f" and {len(names) - _NAMED_TENANTS:,} more"
    return (
        f"Note:     {subject} no rate, concurrency or budget limit: {listed}. Set one on a plan, "
        "or with `kvgrove tenant set NAME tokens_per_minute=N`."
    )


def ready(url: str) -> str:
    return f"Ready at {url}/v1"


def _curl_line(settings: Settings, url: str, key: str) -> str:
    # A plain name if there is one; a wildcard matches itself.
    name = min(settings.model_names, key=lambda name: "*" in name)
    body = {"model": name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    headers = ["-H", f"Authorization: Bearer {key}", "-H", "Content-Type: application/json"]
    return shlex.join(["curl", f"{url}/v1/chat/completions", *headers, "-d", json.dumps(body)])
