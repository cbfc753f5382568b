"""On PYTHONPATH, this slows a worker to the pace of a real model, so that it uses little CPU."""

import sys
import time

STEP_PAUSE_SECONDS = 0.01

if "kvgrove.worker.main" in sys.orig_argv:
    from kvgrove.engine.engine import Engine

    plain_step = Engine.step

    def step(self):
        time.sleep(STEP_PAUSE_SECONDS)
        return plain_step(self)

    Engine.step = step
