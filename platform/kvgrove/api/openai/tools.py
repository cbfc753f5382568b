"""Tools and tool choices, which chat completions and Responses nest differently."""

from typing import Literal

from kvgrove.api.http.body import not_supported
from kvgrove.gateway.refusal import invalid, shown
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


def require_direct_calls(allowed_callers: list[str] | None, path: str) -> None:
    """Hosted APIs let a tool be called by a program that the model writes, and by nothing else."""
    if allowed_callers and "direct" not in allowed_callers:
        raise not_supported(f"{path}.allowed_callers", "`allowed_callers` without `direct`")
