"""A rank other than 0: `python -m kvgrove.worker.follower FD`, with a socket to the leader."""

from typing import NoReturn

from kvgrove.system.child_process import ParentLink, run_child


def _work(link: ParentLink) -> NoReturn:
    # Importing torch takes seconds, in which the link must already notice the leader's death.
    from kvgrove.worker.tensor_parallel import run_follower

    run_follower(link)


if __name__ == "__main__":
    run_child(_work)
