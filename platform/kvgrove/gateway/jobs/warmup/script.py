"""A warmup script once the files that it names have been read in."""

import json
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvgrove.gateway.refusal import Cause, Refusal, invalid
from kvgrove.system.validation import FieldError, UnknownField, convert
from kvgrove_tenants.directory.names import check_name
from kvgrove_tenants.errors import InvalidName

MAX_OPERATOR_BYTES = 8 << 20
MAX_TENANT_BYTES = 1 << 20
MAX_PROMPTS = 256  # a prompt counts once for each tenant or plan that it names, as its bytes do
FILE_FIELDS = ("system_file", "tools_file", "messages_file")


class WarmupPrompt(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The beginning of a chat completion, and whose cache gets it."""

    tenants: list[str] = []
    plans: list[str] = []  # every tenant that is on one of them, now or later
    publish: bool = False
    pin: bool = False
    system: str | None = None
    tools: list[dict[str, Any]] = []
    messages: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: str = ""
    canonical_tools: bool = False  # for a published prompt; others follow their tenant's


class WarmupScript(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    prompts: Annotated[list[WarmupPrompt], Meta(min_length=1, max_length=MAX_PROMPTS)]


# The prompts that go to one tenant, or to plans and to all, each with its place in the script.
Part = list[tuple[int, WarmupPrompt]]


def checked_script(fields: dict[str, Any], *, by_operator: bool) -> WarmupScript:
    """Raises `Refusal`. The chat dialect checks messages and tools later."""
    _check_json(fields)
    try:
        script = convert(fields, WarmupScript)
        check_name(script.name)
    except FieldError as error:
        raise _refusal(error) from None
    except InvalidName as error:
        raise Refusal(Cause.INVALID_VALUE, str(error), "name") from None
    copies = size_bytes = 0
    for index, prompt in enumerate(script.prompts):
        _check_prompt(prompt, f"prompts[{index}]", by_operator)
        times = len(set(prompt.tenants)) + len(set(prompt.plans)) or 1
        copies += times
        size_bytes += times * len(as_json(_without_tenants(prompt)))
    most_bytes = MAX_OPERATOR_BYTES if by_operator else MAX_TENANT_BYTES
    for size, limit, unit in ((copies, MAX_PROMPTS, "prompts"), (size_bytes, most_bytes, "bytes")):
        if size > limit:
            problem = f"comes to {size} {unit}, counting each tenant's copy; the limit is {limit}"
            raise invalid("prompts", problem)
    return script


def parts_of(script: WarmupScript) -> dict[str, Part]:
    """The prompts by tenant name.

    The empty name has what is published or for plans, or a tenant's own prompts.
    """
    parts: dict[str, Part] = {}
    for index, prompt in enumerate(script.prompts):
        shared = _without_tenants(prompt)
        for name in dict.fromkeys(prompt.tenants):
            parts.setdefault(name, []).append((index, msgspec.structs.replace(shared, plans=[])))
        if prompt.plans or not prompt.tenants:
            parts.setdefault("", []).append((index, shared))
    return parts


def decode_part(data: bytes | None) -> Part | None:
    """A stored part, or None if it is damaged or has fields that only a later release knows."""
    try:
        return msgspec.convert(json.loads(data or b""), Part)
    except ValueError:
        return None


def as_json(value: object) -> bytes:
    """The standard library keeps whole numbers of any size, and refuses what JSON cannot say."""

    def fields_of(each: object) -> dict[str, Any]:
        if not isinstance(each, Struct):
            raise ValueError(each)
        fields = msgspec.structs.asdict(each)
        if not fields.get("plans"):  # so that a release without the field can read the script
            fields.pop("plans", None)
        return fields

    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=fields_of).encode()


def _without_tenants(prompt: WarmupPrompt) -> WarmupPrompt:
    return msgspec.structs.replace(prompt, tenants=[])


def _check_json(fields: dict[str, Any]) -> None:
    try:
        as_json(fields)
    except UnicodeError:
        problem = "holds a lone surrogate, which is half of a character"
    except ValueError:
        problem = "holds a date, a time, nan or inf, which JSON does not have. Put it in quotes"
    except RecursionError:
        problem = "is nested too deeply"
    else:
        return
    raise Refusal(Cause.INVALID_VALUE, f"The script {problem}.")


def _check_prompt(prompt: WarmupPrompt, path: str, by_operator: bool) -> None:
    for field in ("publish", "tenants", "plans"):
        if not by_operator and getattr(prompt, field):
            raise invalid(
                f"{path}.{field}", "is for the operator. A tenant warms only its own cache"
            )
    if by_operator and prompt.publish == bool(prompt.tenants or prompt.plans):
        audience = '`tenants = ["NAME"]` or `plans = ["NAME"]`'
        raise invalid(path, f"needs either {audience}, or else `publish = true`")
    if "" in prompt.plans:
        raise invalid(f"{path}.plans", "holds an empty name")
    if "" in prompt.tenants:
        raise invalid(f"{path}.tenants", "holds an empty name")
    if prompt.publish and prompt.cache_salt:
        raise invalid(f"{path}.cache_salt", "cannot go with `publish`, which serves every salt")
    if prompt.canonical_tools and not prompt.publish:
        raise invalid(f"{path}.canonical_tools", "goes with `publish`. A tenant's setting holds")
    if not (prompt.system or prompt.tools or prompt.messages):
        raise invalid(path, "is empty. Give it `system`, `tools` or `messages`")
    for index, message in enumerate(prompt.messages):
        if "content_file" in message:
            raise _names_a_file(f"{path}.messages[{index}].content_file")


def _refusal(error: FieldError) -> Refusal:
    if isinstance(error, UnknownField):
        if error.parent and error.name in FILE_FIELDS:
            return _names_a_file(error.path)
        if not error.parent and error.name in (*WarmupPrompt.__struct_fields__, *FILE_FIELDS):
            return invalid(error.path, "belongs to a prompt. Put it under [[prompts]]")
    return invalid(error.path, error.problem)


def _names_a_file(path: str) -> Refusal:
    return invalid(
        path,
        "names a file, and the server opens none for a request. Send the text itself, or use "
        "`kvgrove warmup`, which reads the files where it runs",
    )
