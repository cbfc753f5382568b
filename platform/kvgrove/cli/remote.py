"""The admin routes of a running server, as the commands call them."""

import functools
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import click
import httpx

from kvgrove.errors import StartError
from kvgrove.settings import ADMIN_KEY_VARIABLE, URL_VARIABLE, read_admin_key
from kvgrove_tenants.directory.names import check_name
from kvgrove_tenants.errors import InvalidName

Item = dict[str, Any]

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_SECONDS = 30
_PAGE_ITEMS = 1000
_RETRY_WAITS_SECONDS = (0.2, 1.0)


class OutcomeUnknown(click.ClickException):
    """The server may or may not have acted."""


class Remote:
    """A client of the admin routes.

    A path is given as its segments, so a name can never turn it into another.
    """

    def __init__(self, url: str, admin_key: str) -> None:
        base = _base_url(url)
        self._base = str(base).rstrip("/").removesuffix("/v1")
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {admin_key}"},
            timeout=_TIMEOUT_SECONDS,
            # A proxy cannot reach this machine's own server, and should not see the key.
            trust_env=base.host not in ("127.0.0.1", "::1", "localhost"),
        )

    def close(self) -> None:
        self._client.close()

    def call(self, method: str, *path: str, **options: Any) -> Item:
        with self._reaching():
            reply = self._client.request(method, self._url(path), **options)
        return self._read(reply)

    def events(self, method: str, *path: str, **options: Any) -> Iterator[Item]:
        """The objects of a reply that is a stream of server-sent events."""
        with self._reaching(), self._client.stream(method, self._url(path), **options) as reply:
            if not reply.is_success:
                reply.read()
                self._read(reply)
            # httpx's own lines would also end at characters that JSON leaves as they are.
            rest = b""
            for data in reply.iter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                yield from (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))

    def items(self, *path: str) -> list[Item]:
        found: list[Item] = []
        query: dict[str, object] = {"limit": _PAGE_ITEMS}
        while True:
            page = self.call("GET", *path, params=query)
            found += page["data"]
            if not page["has_more"]:
                return found
            query["cursor"] = page["next_cursor"]

    def create_tenant(self, name: str, values: Item) -> Item:
        """Create a tenant, with retries: the reply has the only copy of its first key."""
        check_name(name)
        headers = {"Idempotency-Key": secrets.token_hex(16)}
        body = {**values, "name": name}
        unknown: click.ClickException | None = None
        for wait_seconds in (0, *_RETRY_WAITS_SECONDS):
            time.sleep(wait_seconds)
            try:
                return self.call("POST", "tenants", json=body, headers=headers)
            except click.ClickException as error:
                if not unknown and not isinstance(error, OutcomeUnknown):
                    raise
                unknown = error
        raise OutcomeUnknown(
            f"{unknown}\nIf the tenant {name!r} was created after all, `kvgrove key rotate` "
            "gives its key `default` a new secret."
        )

    def _url(self, path: tuple[str, ...]) -> str:
        for segment in path:
            check_name(segment)
        return "/".join([self._base, "admin", *(quote(segment, safe="") for segment in path)])

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise click.ClickException(
                f"Cannot reach {self._base}: {error}. Is the server running? "
                f"--url or {URL_VARIABLE} names another."
            ) from None
        except httpx.HTTPError as error:
            raise OutcomeUnknown(f"{self._base} did not answer: {error}") from None

    def _read(self, reply: httpx.Response) -> Item:
        if reply.status_code == 204:
            return {}
        try:
            body = dict(reply.json())
            if reply.status_code == 202 and body.get("stored") is False:
                click.echo(f"Warning: {body['message']}", err=True)
            if reply.is_success:
                return body
            message = str(body["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = f"{self._base} answered HTTP {reply.status_code}, and not as kvgrove does."
        if reply.status_code == 401:
            message += f" Check {ADMIN_KEY_VARIABLE}."
        raise (OutcomeUnknown if reply.is_server_error else click.ClickException)(message)


def _base_url(text: str) -> httpx.URL:
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL:
        url = httpx.URL()
    plain = url.host and not (url.userinfo or url.query or url.fragment)
    if url.scheme not in ("http", "https") or not plain or (url.port or 0) > 65535:
        raise click.UsageError(f"--url or {URL_VARIABLE} must look like {DEFAULT_URL}.")
    return url


def on_server(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --url and --json, and passes a `Remote` and `as_json`."""

    @click.option(
        "--url",
        metavar="URL",
        envvar=URL_VARIABLE,
        default=DEFAULT_URL,
        help=f"The server. Default: ${URL_VARIABLE}, or {DEFAULT_URL}.",
    )
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @functools.wraps(command)
    def run(url: str, **given: Any) -> None:
        try:
            if (admin_key := read_admin_key(os.environ)) is None:
                raise click.ClickException(f"Set {ADMIN_KEY_VARIABLE} to an admin key.")
            remote = Remote(url, admin_key)
            click.get_current_context().call_on_close(remote.close)
            command(remote, **given)
        except (StartError, InvalidName) as error:
            raise click.ClickException(str(error)) from None

    return run
