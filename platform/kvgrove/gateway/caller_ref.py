"""Follows one request's key and limits, which an admin may change while the request is open."""

from dataclasses import replace

from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove_tenants.crypto.api_keys import digest
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.directory.directory import Directory, TenantSecret
from kvgrove_tenants.directory.own_values import loaded, quota_of


class Standing:
    """Meters are shared, so one given an outdated `Caller` would undo a change for everybody."""

    def __init__(self, directory: Directory, key: str) -> None:
        self._directory = directory
        self._digest = digest(key)
        self._limits_read_at = -1  # a position in the directory's log

    def current(self) -> Caller | None:
        """None once the key is revoked. Between changes it is the same object, and costs little."""
        holder = self._directory.holder(self._digest)
        return self._directory.caller(holder) if isinstance(holder, TenantSecret) else None

    def limits(self, last: Caller) -> Caller:
        """The limits of a running request, which outlives its key. `last` if nothing changed."""
        if (caller := self.current()) is not None:
            return caller
        directory = self._directory
        if self._limits_read_at == directory.log_position:
            return last
        self._limits_read_at = directory.log_position
        if (terms := directory.tenant_terms(last.tenant_id)) is None:
            return last
        key_quota = last.key_quota
        for row in directory.key_rows(last.tenant_name) or ():
            if row.id == last.key_id:  # rotated, and not revoked
                key_quota = quota_of(loaded(row.quota_json))
        return replace(last, terms=terms, key_quota=key_quota)

    def require(self, *, while_suspended: bool = False) -> Caller:
        """The caller as of now, or the `Refusal` that a new request would get."""
        if (caller := self.current()) is None:
            raise Refusal(Cause.INVALID_KEY, "The API key is not valid.")
        if caller.terms.suspended and not while_suspended:
            raise Refusal(
                Cause.SUSPENDED,
                f"The tenant {caller.tenant_name!r} is suspended. Only its usage can be read.",
            )
        return caller
