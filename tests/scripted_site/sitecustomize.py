"""Python imports this at start in every process of a server that has `tests.scripted.SCRIPTED`."""

import sys

if "kvgrove.worker.main" in sys.orig_argv:
    from tests.scripted import steer_the_engine

    steer_the_engine()
