"""Which scripts this server should hold: the stored ones, and those of its `--warmup` files."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvgrove.gateway.jobs.warmup.placement import PromptTask
from kvgrove.gateway.jobs.warmup.script import Part, WarmupScript, decode_part, parts_of
from kvgrove.gateway.jobs.warmup.state import PromptState, ScriptState
from kvgrove.gateway.refusal import invalid, shown
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.stored.warmups import ScriptKey, WarmupStore

_UNREADABLE = "The stored text is damaged, or from a later release. Send the script again."
_NO_TENANT = "There is no such tenant yet. It is warmed once there is."


@dataclass
class ScriptPlan:
    """A script as it is to be run."""

    version: str
    state: ScriptState
    tasks: list[PromptTask] = field(default_factory=list)

    def add(self, tenant_id: str, tenant: str | None, part: Part) -> None:
        for index, prompt in part:
            state = PromptState(index=index, tenant=tenant, pin=prompt.pin)
            self.state.prompts.append(state)
            self.tasks.append(PromptTask(state, tenant_id, prompt))

    def ordered(self) -> "ScriptPlan":
        """What is published goes first, so that a tenant's longer prompt continues it."""
        self.tasks.sort(key=lambda task: (bool(task.tenant_id), task.state.index))
        self.state.prompts.sort(key=lambda state: (state.index or 0, state.tenant or ""))
        return self


class Sources:
    """Loads scripts from the store and from files. A stored one hides a file of the same name."""

    def __init__(
        self, store: WarmupStore, directory: TenantDirectory, files: Sequence[WarmupScript]
    ) -> None:
        self._store = store
        self._directory = directory
        self.files = {ScriptKey(OPERATOR.tenant_id, each.name): parts_of(each) for each in files}

    async def versions(self) -> dict[ScriptKey, str]:
        """Each script's version, in running order: the operator's first, led by what publishes."""
        stored = await self._store.versions()
        ids = self._tenant_ids() if self.files else {}
        versions = {key: _file_version(parts, ids) for key, parts in self.files.items()} | stored
        publishing = [key for key, parts in self.files.items() if "" in parts]
        order = sorted([*publishing, *stored, *self.files], key=lambda key: bool(key.owner_id))
        return {key: versions[key] for key in order}

    async def load(self, key: ScriptKey) -> ScriptPlan | None:
        if (stored := await self._store.get(key)) is None:
            return self._from_file(key) if key in self.files else None
        plan = ScriptPlan(stored.version, ScriptState(name=key.name, created_at=stored.created_at))
        parts = await asyncio.to_thread(
            lambda: {tenant_id: decode_part(data) for tenant_id, data in stored.parts.items()}
        )
        names = self._directory.tenant_names()
        if parts.keys() - {""} - names.keys():  # another gateway has only just made the tenant
            await self._directory.catch_up()
            names = self._directory.tenant_names()
        for tenant_id, part in parts.items():
            tenant = names.get(tenant_id)
            if part is None:
                damage = PromptState(index=None, tenant=tenant, state="failed", error=_UNREADABLE)
                plan.state.prompts.append(damage)
            else:
                plan.add(tenant_id, tenant, part)
        return plan.ordered()

    def addressed(self, key: ScriptKey, script: WarmupScript) -> tuple[ScriptPlan, dict[str, Part]]:
        """A script that was sent, and its parts by tenant id. A name may be used again."""
        plan, parts = ScriptPlan("", ScriptState(name=key.name)), {}
        names, ids = self._directory.tenant_names(), self._tenant_ids()
        for name, part in parts_of(script).items():
            if name and name not in ids:
                problem = f"names {shown(name)}, and there is no such tenant"
                raise invalid(f"prompts[{part[0][0]}].tenants", problem)
            tenant_id = ids[name] if name else key.owner_id
            parts[tenant_id] = part
            plan.add(tenant_id, names.get(tenant_id), part)
        return plan.ordered(), parts

    def _from_file(self, key: ScriptKey) -> ScriptPlan:
        parts, ids = self.files[key], self._tenant_ids()
        plan = ScriptPlan(_file_version(parts, ids), ScriptState(name=key.name, source="file"))
        for name, part in parts.items():
            if name and name not in ids:
                plan.state.prompts += [
                    PromptState(index=index, tenant=name, pin=prompt.pin, error=_NO_TENANT)
                    for index, prompt in part
                ]
            else:
                plan.add(ids.get(name, OPERATOR.tenant_id), name or None, part)
        return plan.ordered()

    def _tenant_ids(self) -> dict[str, str]:
        return {name: tenant_id for tenant_id, name in self._directory.tenant_names().items()}


def _file_version(parts: dict[str, Part], ids: dict[str, str]) -> str:
    """The file is read once, so only the tenants behind its names can change."""
    return repr([ids.get(name) for name in parts])
