"""Python imports this at start in every process of a server that has `tests.scripted.SCRIPTED`.

In a worker it takes the place of the main module, and never returns.
"""

import sys

if "kvgrove.worker.main" in sys.orig_argv:
    from kvgrove.system.child_process import run_child
    from tests.scripted import run_scripted_worker

    run_child(run_scripted_worker)
