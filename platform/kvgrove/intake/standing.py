"""Follows one request's key and limits, which an admin may change while the request is open."""

from kvgrove.intake.refusal import Cause, Refusal
from kvgrove_tenants.callers import Caller
from kvgrove_tenants.directory import Directory, TenantSecret
from kvgrove_tenants.keys import digest


class Standing:
    """Meters are shared, so one given an outdated `Caller` would undo a change for everybody."""

    def __init__(self, directory: Directory, key: str) -> None:
        self._directory = directory
        self._digest = digest(key)

    def current(self) -> Caller | None:
        """None once the key is revoked. Between changes it is the same object, and costs little."""
        holder = self._directory.holder(self._digest)
        return self._directory.caller(holder) if isinstance(holder, TenantSecret) else None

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
