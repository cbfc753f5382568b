"""A worker that outlived its gateways may have tenants that were deleted meanwhile."""

from contextlib import suppress

from kvgrove.cluster.fleet import Fleet
from kvgrove.cluster.replica import Replica
from kvgrove_radix.node import OPERATOR
from kvgrove_tenants.directory import Directory
from kvgrove_tenants.errors import StoreError


async def forget_deleted_tenants(directory: Directory, fleet: Fleet, replica: Replica) -> None:
    """Of those in the replica's latest statistics. While the database is down, it cannot tell."""
    met = {each for part in replica.tally.parts() for each in part.tenants} - {OPERATOR.tenant_id}
    if unknown := [each for each in met if not directory.has_tenant(each)]:
        with suppress(StoreError):
            await directory.catch_up()  # another gateway may just have made one
            for tenant_id in unknown:
                if not directory.has_tenant(tenant_id):
                    fleet.forget(tenant_id)
