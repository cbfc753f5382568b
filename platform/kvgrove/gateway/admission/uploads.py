"""Bounds the bytes of the bodies that are being read, or wait to be decoded and tokenised."""

from kvgrove.gateway.admission.shares import SharedPool
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal


class UploadBudget:
    """Small bodies have a pool of their own, so no flood of large ones can shed them."""

    def __init__(self, limits: Limits) -> None:
        self._small_bytes = limits.small_body_bytes
        self._small = SharedPool(limits.upload_bytes)
        self._large = SharedPool(limits.upload_bytes)

    def pool_for(self, size_bytes: int) -> SharedPool:
        return self._small if size_bytes <= self._small_bytes else self._large


class Upload:
    """One body's part of the budget. Only bytes that have come count, so a promise holds none."""

    def __init__(self, budget: UploadBudget, tenant_id: str, declared_bytes: int) -> None:
        """Raises `Refusal` if there is no room now for what is declared."""
        self._budget = budget
        self._tenant_id = tenant_id
        self._declared_bytes = declared_bytes
        self._pool = budget.pool_for(declared_bytes)
        self._held_bytes = 0
        self._require_room(declared_bytes)

    def grow_to(self, size_bytes: int) -> None:
        """Raises `Refusal`, and then holds nothing."""
        self.release()
        self._pool = self._budget.pool_for(max(size_bytes, self._declared_bytes))
        self._require_room(size_bytes)
        self._pool.take(self._tenant_id, size_bytes)
        self._held_bytes = size_bytes

    def release(self) -> None:
        self._pool.give_back(self._tenant_id, self._held_bytes)
        self._held_bytes = 0

    def _require_room(self, size_bytes: int) -> None:
        if not self._pool.has_room(self._tenant_id, size_bytes):
            raise Refusal(
                Cause.QUEUE_FULL,
                "The server is already reading as many request bodies as it has room for. "
                "Try again shortly.",
            )
