"""The server as a process: its socket, data folder, workers, signals and exit."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from kvgrove.errors import StartError
from kvgrove.server.listener import allow_many_connections, listen, local_url
from kvgrove.server.tls import tls_options
from kvgrove.settings import Secrets, Settings
from kvgrove.system.heap import map_large_blocks
from kvgrove.system.logs import configure_logs
from kvgrove.worker.process import WorkerProcess

if TYPE_CHECKING:
    from kvgrove.cluster.link import Launcher


class StopSignals:
    """The first SIGTERM or Ctrl-C calls `on_first`; the second ends the process at once."""

    def __init__(self) -> None:
        # Until the service opens its database, there is nothing to finish.
        self.on_first: Callable[[], object] = lambda: os._exit(0)
        self._seen = False
        self.install()

    def install(self) -> None:
        # The event loop's own handlers would not run while something blocks the loop.
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._seen:
            os._exit(128 + number)
        self._seen = True
        self.on_first()


def run(settings: Settings, secrets: Secrets) -> NoReturn:
    """Serve until a signal or a failure, then end the process."""
    signals = StopSignals()
    configure_logs(settings.log_format)
    status = 0
    try:
        _serve(settings, secrets, signals)
    except StartError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        status = 1
    # An ordinary exit would wait for threads that are still downloading or tokenising.
    os._exit(status)


def _serve(settings: Settings, secrets: Secrets, signals: StopSignals) -> None:
    _check_prefill_replicas(settings)
    gpus = () if settings.ray_address else _dedicated_places(settings)
    tls = tls_options(settings)
    listener = listen(settings.host, settings.port)
    if not settings.database_url:
        _prepare_data_dir(settings.data_dir)
    allow_many_connections()
    map_large_blocks()
    print(f"Listening on {local_url(listener, secure=bool(tls))}")

    def run_service(launcher: "Launcher") -> None:
        import uvloop

        from kvgrove.server.service import Service

        async def serve() -> None:
            service = Service(settings, secrets, listener, launcher, tls)
            signals.on_first = service.request_stop
            await service.run()

        uvloop.new_event_loop().run_until_complete(serve())

    if settings.ray_address:
        _serve_on_ray(settings, signals, run_service)
        return
    processes = [WorkerProcess() for _ in range(settings.replicas)]
    try:
        # These imports take as long as the workers' own, so they come after their start.
        from kvgrove.cluster.local import LocalLauncher

        run_service(LocalLauncher(processes, gpus))
    finally:
        for process in processes:
            process.kill()


def _serve_on_ray(
    settings: Settings, signals: StopSignals, run_service: Callable[["Launcher"], None]
) -> None:
    from kvgrove.cluster.ray.joining import join

    deployment = join(settings)
    signals.install()
    from kvgrove.cluster.ray.launcher import RayLauncher

    launcher = RayLauncher(deployment, settings)
    try:
        run_service(launcher)
    except StartError:
        launcher.abandon()
        raise


def _check_prefill_replicas(settings: Settings) -> None:
    if not (count := settings.prefill_replicas):
        if settings.source("min_remote_prefill_tokens") != "default":
            raise StartError(
                "--min-remote-prefill-tokens has no effect without --prefill-replicas."
            )
        return
    if count >= settings.replicas:
        raise StartError(
            f"--prefill-replicas is {count} and --replicas is {settings.replicas}, which leaves "
            f"none to decode. --replicas counts both kinds, so set it to {count + 1} or more."
        )
    if sys.platform != "linux":
        raise StartError("--prefill-replicas needs Linux.")


def _dedicated_places(settings: Settings) -> tuple[int, ...]:
    """The first GPU of each dedicated worker."""
    if not (gpus := settings.dedicated_gpus):
        return ()
    size, first = settings.tensor_parallel_size, int(settings.device.partition(":")[2] or 0)
    places = gpus[::size]
    if gpus != tuple(place + rank for place in places for rank in range(size)):
        raise StartError(f"--dedicated-gpus must be runs of {size}, the --tensor-parallel-size.")
    shared = range(first, first + settings.replicas * size)
    if settings.device != "cpu" and (both := [gpu for gpu in gpus if gpu in shared]):
        raise StartError(f"--dedicated-gpus has cuda:{both[0]}, which a shared replica takes.")
    return places


def _prepare_data_dir(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise StartError(f"Cannot write to {folder}: {cause}. Choose another --data-dir.") from None
