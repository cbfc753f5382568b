"""`kvgrove key`."""

import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import get_args

import click

from kvgrove.cli.display import moment, new_key_line, show, table
from kvgrove.cli.fields import parse_assignments
from kvgrove.cli.remote import Item, Remote, on_server
from kvgrove_tenants.directory.callers import TENANT_SCOPES, AdminScope
from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.directory.names import check_name

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _duration_seconds(text: str) -> int:
    if text.strip() == "0":
        return 0
    if parts := re.fullmatch(r"([0-9]{1,12}) ?([smhd])", text.strip()):
        return int(parts[1]) * _UNIT_SECONDS[parts[2]]
    raise click.BadParameter(f"{text!r} must be a duration like 90s, 15m, 12h or 30d.")


def _expiry(text: str | None) -> Item:
    """The part of a request's body that --expires stands for."""
    if text is None:
        return {}
    if text == "never":
        return {"expires_at": None}
    try:
        if "-" not in text:
            return {"expires_at": int(time.time()) + _duration_seconds(text)}
        when = datetime.fromisoformat(text.strip())
    except (ValueError, click.BadParameter):
        raise click.UsageError(
            "--expires must be a duration like 30d, a date like 2030-01-31, a time like "
            f"2030-01-31T12:00Z, or never, not {text!r}."
        ) from None
    return {"expires_at": int(when.replace(tzinfo=when.tzinfo or UTC).timestamp())}


_expires_option = click.option(
    "--expires", metavar="WHEN", help="30d, 2030-01-31 (at 00:00 UTC), a full time, or never."
)
_admin_option = click.option("--admin", is_flag=True, help="For admin keys, not a tenant's.")


@click.group()
def key() -> None:
    """Manage tenants' keys and admin keys. KVGROVE_ADMIN_KEY holds the admin key."""


@key.command()
@click.argument("owner", metavar="TENANT")
@click.argument("limits", metavar="[LIMIT=VALUE]...", nargs=-1)
@click.option("--name", help="What the key is for. Default: default.")
@_expires_option
@_admin_option
@click.option(
    "--scope",
    "scopes",
    type=click.Choice([*TENANT_SCOPES, *get_args(AdminScope)]),
    multiple=True,
    help="What the key may do; repeat it for several. Default: all, or read for an admin key.",
)
@on_server
def create(
    remote: Remote,
    owner: str,
    limits: Sequence[str],
    name: str | None,
    expires: str | None,
    admin: bool,
    scopes: Sequence[str],
    as_json: bool,
) -> None:
    """Create a key and print it, once.

    \b
    kvgrove key create acme --name ci --expires 90d requests_per_minute=10
    kvgrove key create acme --name web --scope inference
    kvgrove key create --admin billing --scope provision
    """
    allowed = get_args(AdminScope) if admin else TENANT_SCOPES
    if foreign := [scope for scope in scopes if scope not in allowed]:
        advice = "a tenant's key. Leave out --admin" if admin else "an admin key. Add --admin"
        raise click.UsageError(f"The scope {foreign[0]} is for {advice}.")
    if admin:
        if limits or name is not None or expires is not None:
            raise click.UsageError("An admin key takes only its name and --scope.")
        check_name(owner)
        created = remote.call("POST", "keys", json={"name": owner, "scopes": scopes or ["read"]})
        text = f"Created the admin key {owner}, which may {', '.join(created['scopes'])}."
    else:
        body = {"quota": parse_assignments(limits, Quota, {}), **_expiry(expires)}
        if scopes:
            body["scopes"] = scopes
        if name is not None:
            check_name(name)
            body["name"] = name
        created = remote.call("POST", "tenants", owner, "keys", json=body)
        text = f"Created the key {created['id']} for {owner}."
    show(as_json, created, f"{text}\n{new_key_line(created['api_key'])}")


@key.command("list")
@click.argument("tenant", required=False)
@_admin_option
@on_server
def list_(remote: Remote, tenant: str | None, admin: bool, as_json: bool) -> None:
    """List a tenant's keys, or the admin keys. Secrets cannot be listed."""
    if admin != (tenant is None):
        raise click.UsageError("Give either a tenant or --admin.")
    rows: list[Sequence[str]]
    if tenant is None:
        keys = remote.items("keys")
        rows = [("NAME", "HINT", "SCOPES", "CREATED")]
        rows += [
            (each["name"], each["hint"], ",".join(each["scopes"]), moment(each["created_at"]))
            for each in keys
        ]
    else:
        keys = sorted(remote.items("tenants", tenant, "keys"), key=lambda each: each["created_at"])
        rows = [("ID", "NAME", "HINT", "CREATED", "EXPIRES", "LIMITS", "SCOPES"), *map(_row, keys)]
    show(as_json, keys, table(rows))


@key.command("set")
@click.argument("tenant")
@click.argument("which", metavar="KEY")
@click.option(
    "--scope",
    "scopes",
    type=click.Choice(TENANT_SCOPES),
    multiple=True,
    required=True,
    help="What the key may do from now on; repeat it for several.",
)
@on_server
def set_(remote: Remote, tenant: str, which: str, scopes: Sequence[str], as_json: bool) -> None:
    """Replace the scopes of a tenant's key. KEY is its id or name."""
    path = ("tenants", tenant, "keys", _key_id(remote, tenant, which))
    changed = remote.call("PATCH", *path, json={"scopes": scopes})
    show(as_json, changed, f"The key {changed['id']} now has: {', '.join(changed['scopes'])}.")


@key.command()
@click.argument("tenant")
@click.argument("which", metavar="KEY")
@click.option(
    "--grace",
    metavar="DURATION",
    default="0",
    help="How long the old secret goes on working, as in 15m or 7d. Default: 0.",
)
@_expires_option
@on_server
def rotate(
    remote: Remote, tenant: str, which: str, grace: str, expires: str | None, as_json: bool
) -> None:
    """Give a tenant's key a new secret. KEY is its id or name.

    To replace an admin key, create another and revoke the old one.
    """
    body = {"grace_seconds": _duration_seconds(grace), **_expiry(expires)}
    path = ("tenants", tenant, "keys", _key_id(remote, tenant, which), "rotate")
    rotated = remote.call("POST", *path, json=body)
    ends_at = rotated["grace_ends_at"]
    old = f"works until {moment(ends_at)}" if ends_at else "no longer works"
    show(as_json, rotated, f"The old secret {old}.\n{new_key_line(rotated['api_key'])}")


@key.command()
@click.argument("owner", metavar="TENANT")
@click.argument("which", metavar="KEY", required=False)
@_admin_option
@click.option("--force", is_flag=True, help="Revoke even the last admin key with every scope.")
@on_server
def revoke(
    remote: Remote, owner: str, which: str | None, admin: bool, force: bool, as_json: bool
) -> None:
    """End a key at once. KEY is its id or name.

    \b
    kvgrove key revoke acme ci
    kvgrove key revoke --admin billing
    """
    if admin != (which is None):
        raise click.UsageError("Give either a tenant and its key, or --admin and a name.")
    if which is None:
        remote.call("DELETE", "keys", owner, params={"force": force})
        show(as_json, {"name": owner, "revoked": True}, f"Revoked the admin key {owner}.")
    else:
        key_id = _key_id(remote, owner, which)
        remote.call("DELETE", "tenants", owner, "keys", key_id)
        show(as_json, {"id": key_id, "revoked": True}, f"Revoked the key {key_id} of {owner}.")


def _key_id(remote: Remote, tenant: str, which: str) -> str:
    keys = remote.items("tenants", tenant, "keys")
    ids = [str(each["id"]) for each in keys if which in (each["id"], each["name"])]
    if len(ids) > 1:
        raise click.ClickException(
            f"{tenant} has {len(ids)} keys named {which!r}. Give an id: {', '.join(ids)}."
        )
    if not ids:
        # The text is not repeated, because it may be the secret.
        raise click.ClickException(
            f"{tenant} has no key with that id or name. `kvgrove key list` shows them."
        )
    return ids[0]


def _row(each: Item) -> Sequence[str]:
    limits = [f"{name}={limit}" for name, limit in each["quota"].items() if limit is not None]
    times = moment(each["created_at"]), moment(each["expires_at"])
    scopes = ",".join(each["scopes"])
    return each["id"], each["name"], each["hint"], *times, " ".join(limits) or "-", scopes
