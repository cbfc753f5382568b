"""What a script has done in this server's worker. None of it is the script's text."""

from typing import Literal

from msgspec import Struct

State = Literal["waiting", "running", "warm", "shortened", "skipped", "failed"]


class PromptState(Struct, kw_only=True):
    """One prompt, for one tenant."""

    object: Literal["warmup.prompt"] = "warmup.prompt"
    index: int | None  # in the script; None stands for prompts that could not be read
    tenant: str | None  # None is published, or for a plan that has no tenant
    plan: str | None = None  # the plan through which the prompt reaches the tenant
    pin: bool = False
    state: State = "waiting"
    tokens: int = 0  # the prefix that a request finds cached
    computed_tokens: int = 0  # by the last run; the rest was cached already
    error: str | None = None

    def label(self) -> str:
        what = "prompts" if self.index is None else f"prompts[{self.index}]"
        if self.tenant is None and self.plan is not None:
            return f"{what} for the plan {self.plan!r}"
        return what if self.tenant is None else f"{what} for {self.tenant!r}"

    def summary(self) -> str:
        """One line for people."""
        if self.error is not None:
            return f"{self.label()}: {self.error}"
        line = f"{self.label()}: {self.tokens:,} tokens ({self.computed_tokens:,} computed)"
        if self.tenant is None:
            line += ", published"
        if self.pin:
            line += ", pinned"
        return line


class ScriptState(Struct, kw_only=True):
    object: Literal["warmup"] = "warmup"
    name: str
    source: Literal["stored", "file"] = "stored"
    created_at: int | None = None
    state: State = "waiting"
    prompts: list[PromptState] = []

    def conclude(self) -> None:
        states = {prompt.state for prompt in self.prompts}
        self.state = "failed" if "failed" in states else "warm" if "warm" in states else "waiting"
