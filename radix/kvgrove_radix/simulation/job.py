"""A process that answers one question, so that a server's replays take nothing from its requests.

Its input is the question on one line, a trace, and `END`. It writes the report, and exits as soon
as its input closes, which it does even if the server is killed.
"""

import os
import resource
import sys
import threading
from itertools import takewhile

import msgspec

from kvgrove_radix.simulation.files import read_trace
from kvgrove_radix.simulation.lines import numbered_lines
from kvgrove_radix.simulation.report import Question, simulate

END = b"end"
CPU_SECONDS = 600
_NICENESS = 10


def main() -> None:
    os.nice(_NICENESS)
    if resource.getrlimit(resource.RLIMIT_CPU)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    lines = numbered_lines(sys.stdin.buffer)
    question = msgspec.json.decode(next(lines)[1], type=Question)
    trace = read_trace(takewhile(lambda line: line[1] != END, lines))
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    sys.stdout.buffer.write(msgspec.json.encode(simulate(trace, question)))


def _exit_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
