"""An in-process gateway whose engines say what `say` tells them, for the fixture `model`."""

import asyncio

from kvgrove.worker.loading import load_engine
from tests.cluster.in_process import Launcher, site, until
from tests.scripted import _follow_scripts
from tests.serving import PATIENCE_SECONDS


class ScriptedLauncher(Launcher):
    async def open(self, settings, dedicated):
        self.attach_to = load_engine(settings, process_rows=_follow_scripts(settings.model_folder))
        return await super().open(settings, dedicated)


def sited(replicas=1, **settings):
    def decorate(test):
        def run(model, tmp_path):
            async def scenario():
                opened = site(model, tmp_path, replicas, launcher=ScriptedLauncher(), **settings)
                async with asyncio.timeout(PATIENCE_SECONDS), opened as s:
                    await test(s, await s.tenant("acme"))

            asyncio.run(scenario())

        return run

    return decorate


async def ask(s, tenant, messages, **fields):
    return await s.complete(tenant, messages, **{"max_tokens": 100, "ignore_eos": False, **fields})


async def pause(s):
    await until(lambda: not s.gateway.history.tasks)
