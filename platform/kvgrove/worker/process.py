"""A worker or a rank as a child process, and what to tell the operator when it ends."""

import signal
import subprocess
from collections.abc import Sequence

from kvgrove.system.child_process import ChildProcess

# A process closes its socket a moment before its exit status can be read.
_EXIT_WAIT_SECONDS = 5


class WorkerProcess(ChildProcess):
    """A child that imports the engine at once and then waits for its settings. Start it early."""

    def __init__(self, module: str = "kvgrove.worker.main", files: Sequence[int] = ()) -> None:
        super().__init__(module, files)

    def cause_of_death(self) -> str:
        """Words that complete "The worker ...". Call it once the socket has closed; it blocks."""
        try:
            status = self.wait(_EXIT_WAIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.kill()
            return "closed its connection"
        if status == -signal.SIGKILL:
            return (
                "was killed (SIGKILL), most often a sign that memory ran out: "
                "lower --kv-cache-tokens or use a smaller model"
            )
        if status < 0:
            return f"crashed with signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}; its error is printed above"
