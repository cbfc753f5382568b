"""The worker process: `python -m kvgrove.worker.main FD`, where FD is a socket to the gateway."""

from typing import NoReturn

from kvgrove.system.child_process import ParentLink, run_child


def _work(link: ParentLink) -> NoReturn:
    # Importing torch takes seconds, in which the link must already answer pings.
    from kvgrove.worker.core import run_worker

    run_worker(link)


if __name__ == "__main__":
    run_child(_work)
