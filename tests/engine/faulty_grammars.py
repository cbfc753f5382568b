"""A grammar process in which some grammars crash or hang. Its faults come from their source."""

import ctypes
import os
import signal
import time

from kvgrove.engine.grammar.process import serve_grammars
from kvgrove.guidance import compile_grammar
from kvgrove.system.child_process import run_child


def compile_or_fail(trie, source):
    if "crashes" in source:
        os.kill(os.getpid(), signal.SIGKILL)
    elif "holds the GIL" in source:
        ctypes.PyDLL(None).sleep(3600)
    elif "never ends" in source:
        time.sleep(3600)
    return compile_grammar(trie, source)


if __name__ == "__main__":
    run_child(lambda link: serve_grammars(link, compile_or_fail))
