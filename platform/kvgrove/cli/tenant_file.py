"""A file that declares plans and tenants, and the changes that make a server match it."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import click
import msgspec

from kvgrove.cli.fields import PlanValues, TenantValues, problems
from kvgrove.cli.remote import Item
from kvgrove.system.tomlfile import read_toml
from kvgrove.system.validation import suggest
from kvgrove_tenants.directory.names import check_name
from kvgrove_tenants.directory.own_values import Values, config_of, dumped
from kvgrove_tenants.errors import InvalidName

Kind = Literal["plan", "tenant"]
Named = dict[str, Values]

_SHAPES = {"plans": PlanValues, "tenants": TenantValues}
_SHOWN_PROBLEMS = 20


@dataclass(frozen=True)
class Declaration:
    file: str
    plans: Named
    tenants: Named


@dataclass(frozen=True)
class PlannedChange:
    action: Literal["create", "update", "delete"]
    kind: Kind
    name: str
    before: Values = field(default_factory=dict)
    after: Values = field(default_factory=dict)  # None gives up a value


def read_declaration(file: str) -> Declaration:
    """The plans and tenants in a file. The error lists all of its mistakes."""
    try:
        # TOML's dates and times become text.
        sections = msgspec.to_builtins(read_toml(file))
    except RecursionError:
        raise click.ClickException(f"{file} is nested too deeply.") from None
    _refuse(file, [each for item in sections.items() for each in _section_problems(*item)])
    return Declaration(file, sections.get("plans", {}), sections.get("tenants", {}))


def _section_problems(section: str, entries: object) -> Iterator[str]:
    if section not in _SHAPES:
        yield f"There is no section {section!a:.80}. {suggest(section, _SHAPES)}."
        return
    if not isinstance(entries, dict):
        yield f"Each of the {section} needs a table of its own, headed [{section}.NAME]."
        return
    for name, values in entries.items():
        heading = f"[{section}.{json.dumps(name):.140}]"
        if not isinstance(values, dict):
            yield f"{section}.{name!a:.80} is a value. Put it under a heading [{section}.NAME]."
            continue
        try:
            check_name(name)
        except InvalidName as error:
            yield f"{heading}: {error}"
        for key, value in values.items():
            for problem in problems({key: value}, _SHAPES[section]):
                if isinstance(value, dict) and key not in _SHAPES[section].__struct_fields__:
                    problem += f' A name with a dot needs quotes: [{section}."example.com"].'
                yield f"{heading}: {problem}"


def changes_for(
    declared: Declaration, plans: list[Item], tenants: list[Item], *, prune: bool
) -> list[PlannedChange]:
    """The changes that make the server match the file, in an order that it accepts."""
    plans_now = {plan["name"]: plan["own"] for plan in plans}
    tenants_now = {each["name"]: {**each["own"], "plan": each["plan"]} for each in tenants}
    usable = sorted({*declared.plans, *(() if prune else plans_now)})
    found = [
        f"The plan {plan!a:.140} of the tenant {name!r} is not declared"
        + (", so --prune would delete it." if plan in plans_now else f". {suggest(plan, usable)}.")
        for name, values in declared.tenants.items()
        if (plan := values.get("plan")) is not None and plan not in usable
    ]
    if prune and tenants and not declared.tenants:
        found.append("It declares no tenant, so --prune would delete them all.")
    _refuse(declared.file, found)

    changes = [
        *_differences("plan", declared.plans, plans_now),
        *_differences("tenant", declared.tenants, tenants_now),
    ]
    if prune:
        changes += [
            PlannedChange("delete", "tenant", n) for n in tenants_now if n not in declared.tenants
        ]
        changes += [
            PlannedChange("delete", "plan", n) for n in plans_now if n not in declared.plans
        ]
    return changes


def check_reserves(
    declared: Declaration,
    plans: list[Item],
    tenants: list[Item],
    pool_tokens: Callable[[], int],
    *,
    prune: bool,
) -> None:
    """Check the reserves before any change. The server would refuse them only halfway through.

    `pool_tokens` is one replica's size. A dedicated tenant's reserve is in a pool of its own.
    """
    plans_after = {plan["name"]: plan["own"] for plan in plans} | declared.plans
    kept = (
        {} if prune else {each["name"]: {**each["own"], "plan": each["plan"]} for each in tenants}
    )
    found = []
    reserved_tokens = 0
    for kind, named in (("plan", declared.plans), ("tenant", kept | declared.tenants)):
        for name, values in named.items():
            config = config_of(dumped(plans_after.get(values.get("plan"), {})), dumped(values))
            reserve, cap = config.cache_reserved_tokens, config.cache_max_tokens
            if kind == "tenant" and config.isolation == "shared":
                reserved_tokens += reserve
            if cap is not None and reserve > cap:
                found.append(
                    f"The {kind} {name!r} would have cache_reserved_tokens of {reserve}, which is "
                    f"more than its cache_max_tokens of {cap}."
                )
    now_tokens = sum(
        each["cache_reserved_tokens"] for each in tenants if each["isolation"] == "shared"
    )
    if reserved_tokens > now_tokens and reserved_tokens > (capacity_tokens := pool_tokens()):
        found.append(
            f"cache_reserved_tokens would add up to {reserved_tokens} over all tenants, from "
            f"{now_tokens} now, and the KV pool holds {capacity_tokens} tokens."
        )
    _refuse(declared.file, found)


def _differences(kind: Kind, declared: Named, present: Named) -> Iterator[PlannedChange]:
    for name, wanted in declared.items():
        if name not in present:
            yield PlannedChange("create", kind, name, after=wanted)
            continue
        own = present[name]
        after = {
            key: wanted.get(key)
            for key in _SHAPES[f"{kind}s"].__struct_fields__
            # A suspension is lifted on purpose, never because the file does not mention it.
            if (key in wanted or key != "suspended") and not _same(wanted.get(key), own.get(key))
        }
        if after:
            yield PlannedChange("update", kind, name, {key: own.get(key) for key in after}, after)


def _same(first: object, second: object) -> bool:
    """Whether two values are equal as JSON. Python's `==` would take 1 for true."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def _refuse(file: str, found: list[str]) -> None:
    if len(found) > _SHOWN_PROBLEMS:
        found = [*found[:_SHOWN_PROBLEMS], f"And {len(found) - _SHOWN_PROBLEMS:,} more."]
    if found:
        heading = f"{file} cannot be applied. Nothing was changed."
        raise click.ClickException("\n  ".join([heading, *found]))
