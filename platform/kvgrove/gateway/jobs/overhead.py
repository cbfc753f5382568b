"""The usage of work that no tenant pays for."""

import time

from kvgrove.protocol import Finish
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.usage.entry import UsageEntry

OPERATOR_NAME = "/operator"  # in usage and metrics; no tenant's name has a slash


def overhead_entry(request_id: str, finish: Finish) -> UsageEntry:
    return UsageEntry(
        request_id=request_id,
        ended_at=time.time(),
        tenant_id=OPERATOR.tenant_id,
        tenant_name=OPERATOR_NAME,
        key_id="",
        end_user="",
        outcome="completed" if is_completed(finish) else "failed",
        prompt_tokens=0,
        cached_tokens=0,
        computed_tokens=0,
        output_tokens=0,
        overhead_tokens=finish.forward_tokens,
        sampled_choices=0,
        quota_tokens=0,
        input_price=0.0,
        cached_input_price=0.0,
        output_price=0.0,
    )


def is_completed(finish: Finish) -> bool:
    return finish.reason in ("stop", "length")
