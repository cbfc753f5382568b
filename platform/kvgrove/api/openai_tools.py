"""Tool choices, formats and reasoning, which chat completions and Responses nest differently."""

from typing import Any, Literal

from kvgrove.api.body import not_supported
from kvgrove.intake.refusal import invalid, shown
from kvgrove.prompts.conversation import ToolChoice


def require_function(kind: object, path: str) -> None:
    if kind not in (None, "function"):
        raise not_supported(f"{path}.type", f"A tool of the type {shown(kind)}")


def allowed_choice(
    mode: Literal["auto", "none", "required"], names: list[str], parallel: bool, path: str
) -> ToolChoice:
    if not names and mode == "required":
        raise invalid(path, "must not be empty when a call is required")
    return ToolChoice(mode if names else "none", tuple(names), parallel)


def asks_for_json(kind: str, path: str) -> bool:
    if kind not in ("text", "json_object", "json_schema"):
        raise not_supported(f"{path}.type", f"A format of the type {shown(kind)}")
    return kind != "text"


def template_kwargs(effort: str | None, given: dict[str, Any]) -> dict[str, Any]:
    return ({} if effort is None else {"enable_thinking": effort != "none"}) | given
