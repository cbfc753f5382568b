"""`kvgrove tenant`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import click

from kvgrove.cli.display import literal, moment, new_key_line, show, table
from kvgrove.cli.fields import TenantValues, parse_assignments
from kvgrove.cli.remote import Item, Remote, on_server
from kvgrove.cli.tenant_file import PlannedChange, changes_for, check_reserves, read_declaration
from kvgrove_tenants.directory.own_values import LIMITS


@click.group()
def tenant() -> None:
    """Manage the tenants of a running server. KVGROVE_ADMIN_KEY holds the admin key."""


@tenant.command()
@click.argument("name")
@click.argument("assignments", metavar="[FIELD=VALUE]...", nargs=-1)
@on_server
def create(remote: Remote, name: str, assignments: Sequence[str], as_json: bool) -> None:
    """Create a tenant and print its first key.

    For example: kvgrove tenant create acme plan=pro requests_per_minute=600
    """
    created = remote.create_tenant(name, _assigned(remote, assignments, {}))
    show(as_json, created, f"Created {name}.\n{new_key_line(created['api_key'])}")


@tenant.command("list")
@on_server
def list_(remote: Remote, as_json: bool) -> None:
    """List every tenant."""
    tenants = remote.items("tenants")
    rows = [
        (
            each["name"],
            each["plan"] or "-",
            "suspended" if each["suspended"] else "active",
            moment(each["created_at"]),
        )
        for each in tenants
    ]
    show(as_json, tenants, table([("NAME", "PLAN", "STATE", "CREATED"), *rows]))


@tenant.command("show")
@click.argument("name")
@on_server
def show_(remote: Remote, name: str, as_json: bool) -> None:
    """Show the values in effect, and which are the tenant's own."""
    _show_tenant(as_json, remote.call("GET", "tenants", name))


@tenant.command("set")
@click.argument("name")
@click.argument("assignments", metavar="FIELD=VALUE...", nargs=-1, required=True)
@on_server
def set_(remote: Remote, name: str, assignments: Sequence[str], as_json: bool) -> None:
    """Change values, live. FIELD=null goes back to the plan's.

    For example: kvgrove tenant set acme tokens_per_minute=unlimited metadata.region=eu
    """
    found = remote.call("GET", "tenants", name)
    changes = _assigned(remote, assignments, {**found["own"], "plan": found["plan"]})
    _show_tenant(as_json, remote.call("PATCH", "tenants", name, json=changes))


@tenant.command()
@click.argument("name")
@on_server
def suspend(remote: Remote, name: str, as_json: bool) -> None:
    """Refuse the tenant's requests, and keep its keys and settings."""
    changed = remote.call("PATCH", "tenants", name, json={"suspended": True})
    show(as_json, changed, f"Suspended {name}.")


@tenant.command()
@click.argument("name")
@on_server
def resume(remote: Remote, name: str, as_json: bool) -> None:
    """End a suspension."""
    changed = remote.call("PATCH", "tenants", name, json={"suspended": None})
    if changed["suspended"]:  # by its plan
        changed = remote.call("PATCH", "tenants", name, json={"suspended": False})
    show(as_json, changed, f"Resumed {name}.")


@tenant.command()
@click.argument("name")
@click.option("--yes", is_flag=True, help="Do not ask.")
@on_server
def delete(remote: Remote, name: str, yes: bool, as_json: bool) -> None:
    """Delete a tenant and its keys, for good."""
    if not yes:
        remote.call("GET", "tenants", name)
        click.confirm(f"Delete {name} and its keys for good? (--yes)", abort=True, err=True)
    remote.call("DELETE", "tenants", name)
    show(as_json, {"name": name, "deleted": True}, f"Deleted {name}.")


@tenant.command()
@click.argument("file", metavar="FILE.toml")
@click.option("--dry-run", is_flag=True, help="Print the changes, and make none.")
@click.option("--prune", is_flag=True, help="Also delete the tenants and plans that it lacks.")
@on_server
def apply(remote: Remote, file: str, dry_run: bool, prune: bool, as_json: bool) -> None:
    """Make the server's plans and tenants match a file.

    Each change is printed as soon as it is made, a new tenant with its key. With --json, each is
    an object on a line of its own.
    """
    declared = read_declaration(file)
    plans, tenants = remote.items("plans"), remote.items("tenants")
    changes = changes_for(declared, plans, tenants, prune=prune)
    check_reserves(
        declared,
        plans,
        tenants,
        lambda: remote.call("GET", "replicas")["data"][0]["capacity_tokens"],
        prune=prune,
    )
    made = ((change, None) for change in changes) if dry_run else _make_all(remote, changes)
    for change, api_key in made:
        show(as_json, {**asdict(change), "api_key": api_key}, _described(change, api_key))
    count = "1 change" if len(changes) == 1 else f"{len(changes) or 'No'} changes"
    click.echo(f"{count} would be made." if dry_run else f"{count} made.", err=as_json)


def _assigned(remote: Remote, assignments: Sequence[str], own: Item) -> Item:
    def inherited(values: Item) -> Item:
        return remote.call("GET", "plans", values["plan"])["own"] if values.get("plan") else {}

    return parse_assignments(assignments, TenantValues, own, inherited)


def _make_all(
    remote: Remote, changes: list[PlannedChange]
) -> Iterator[tuple[PlannedChange, str | None]]:
    """Make the changes.

    One that is refused for its reserve waits for the others, which may make room.
    """
    done = 0
    waiting = changes
    while waiting:
        deferred: list[PlannedChange] = []
        for change in waiting:
            if deferred and (change.action, change.kind) == ("delete", "plan"):
                deferred.append(change)  # a tenant may have yet to leave it
                continue
            try:
                api_key = _make(remote, change)
            except click.ClickException as error:
                failure = click.ClickException(
                    f"Cannot {change.action} the {change.kind} {change.name!r}: {error.message}\n"
                    f"{done} of {len(changes)} changes were made. Save any keys printed so far, "
                    "then apply the file again for the rest."
                )
                if not error.message.startswith("`cache_reserved_tokens`"):
                    raise failure from None
                deferred.append(change)
            else:
                done += 1
                yield change, api_key
        if len(deferred) == len(waiting):
            raise failure
        waiting = deferred


def _make(remote: Remote, change: PlannedChange) -> str | None:
    """Make one change, and return the key of a new tenant."""
    match change.action, change.kind:
        case "create", "tenant":
            return str(remote.create_tenant(change.name, change.after)["api_key"])
        case "create", "plan":
            remote.call("POST", "plans", json={**change.after, "name": change.name})
        case "update", kind:
            remote.call("PATCH", f"{kind}s", change.name, json=change.after)
        case "delete", kind:
            remote.call("DELETE", f"{kind}s", change.name)
    return None


def _described(change: PlannedChange, api_key: str | None) -> str:
    lines = [f"{change.action} {change.kind} {change.name}"]
    for field, value in change.after.items():
        before = f"{literal(change.before[field])} -> " if change.before else ""
        lines.append(f"{field}: {before}{literal(value)}")
    if api_key:
        lines.append(new_key_line(api_key))
    return "\n    ".join(lines)


def _show_tenant(as_json: bool, found: Item) -> None:
    rows = [(field, found[field] or "-", "") for field in ("name", "id", "plan")]
    rows.append(("created_at", moment(found["created_at"]), ""))
    listed = {"own", *(field for field, _, _ in rows)}
    for field, value in found.items():
        if field not in listed:
            if field == "end_user_quota":
                value = {name: limit for name, limit in value.items() if limit is not None}
            unlimited = value is None and field in LIMITS
            text = "unlimited" if unlimited else literal(value)
            if unlimited and field == "cache_max_pinned_tokens" and field not in found["own"]:
                text = "-"  # its default is a part of the pin budget
            rows.append((field, text, "(own)" if field in found["own"] else ""))
    show(as_json, found, table((field, f"{text}  {source}") for field, text, source in rows))
