"""Which scripts this server should hold: the stored ones, and those of its `--warmup` files."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvgrove.gateway.jobs.warmup.placement import Members, PromptTask
from kvgrove.gateway.jobs.warmup.script import Part, WarmupScript, decode_part, parts_of
from kvgrove.gateway.jobs.warmup.state import PromptState, ScriptState
from kvgrove.gateway.refusal import invalid, shown
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.stored.warmups import ScriptKey, WarmupStore

_UNREADABLE = "The stored text is damaged, or from a later release. Send the script again."
_NO_TENANT = "There is no such tenant yet. It is warmed once there is."
_SKIPPED = "There is no such tenant, so its copy is neither run nor stored."
_EMPTY_PLAN = "No tenant is on this plan yet. Each is warmed when it joins."


@dataclass
class ScriptPlan:
    """A script as it is to be run."""

    version: str
    state: ScriptState
    tasks: list[PromptTask] = field(default_factory=list)
    members: Members = field(default_factory=dict)

    def add(self, tenant_id: str, tenant: str | None, part: Part) -> None:
        """Add a part's prompts, except those for plans."""
        for index, prompt in part:
            if not prompt.plans:
                state = PromptState(index=index, tenant=tenant, pin=prompt.pin)
                self.state.prompts.append(state)
                self.tasks.append(PromptTask(state, tenant_id, prompt))

    def add_plans(self, part: Part, tenants_on: Callable[[str], dict[str, str]]) -> None:
        """Add the prompts for plans, after the others. A tenant gets each prompt once."""
        named = {(task.tenant_id, task.state.index) for task in self.tasks}
        for index, prompt in part:
            for plan in dict.fromkeys(prompt.plans):
                if plan not in self.members:
                    self.members[plan] = tenants_on(plan)
                state = PromptState(index=index, tenant=None, plan=plan, pin=prompt.pin)
                if not self.members[plan]:
                    self.state.prompts.append(replace(state, error=_EMPTY_PLAN))
                for tenant_id, tenant in self.members[plan].items():
                    if (tenant_id, index) not in named:
                        own_state = replace(state, tenant=tenant)
                        self.state.prompts.append(own_state)
                        self.tasks.append(PromptTask(own_state, tenant_id, prompt))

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
        publishing = [
            key
            for key, parts in self.files.items()
            if any(prompt.publish for _, prompt in parts.get("", []))
        ]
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
        plan.add_plans(parts.get("") or [], self._directory.tenants_on_plan)
        return plan.ordered()

    async def addressed(
        self, key: ScriptKey, script: WarmupScript
    ) -> tuple[ScriptPlan, dict[str, Part]]:
        """A script that was sent, and its parts by tenant id. A name may be used again.

        A missing tenant is skipped, so that a script can be sent again after a deletion. It is
        refused only if that leaves nothing to store.
        """
        await self._check_plans(script)
        plan, parts = ScriptPlan("", ScriptState(name=key.name)), {}
        names, ids = self._directory.tenant_names(), self._tenant_ids()
        sent = parts_of(script)
        missing = [name for name in sent if name and name not in ids]
        if len(missing) == len(sent):
            problem = f"names {shown(missing[0])}, and there is no such tenant"
            raise invalid("prompts[0].tenants", problem)
        for name, part in sent.items():
            if name in missing:
                plan.state.prompts += [
                    PromptState(index=index, tenant=name, state="skipped", error=_SKIPPED)
                    for index, _ in part
                ]
                continue
            tenant_id = ids[name] if name else key.owner_id
            parts[tenant_id] = part
            plan.add(tenant_id, names.get(tenant_id), part)
        plan.add_plans(sent.get("", []), self._directory.tenants_on_plan)
        return plan.ordered(), parts

    async def _check_plans(self, script: WarmupScript) -> None:
        if not any(prompt.plans for prompt in script.prompts):
            return
        known = await self._store.plan_names()
        for index, prompt in enumerate(script.prompts):
            if unknown := [name for name in prompt.plans if name not in known]:
                problem = f"names {shown(unknown[0])}, and there is no such plan"
                raise invalid(f"prompts[{index}].plans", problem)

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
        plan.add_plans(parts.get("", []), self._directory.tenants_on_plan)
        return plan.ordered()

    def _tenant_ids(self) -> dict[str, str]:
        return {name: tenant_id for tenant_id, name in self._directory.tenant_names().items()}


def _file_version(parts: dict[str, Part], ids: dict[str, str]) -> str:
    """The file is read once, so only the tenants behind its names can change."""
    return repr([ids.get(name) for name in parts])
