"""The one way in, which says what is missing if Ray is."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from kvgrove.errors import StartError
from kvgrove.settings import Settings

if TYPE_CHECKING:
    from kvgrove.cluster.ray.deployment import Deployment


def join(settings: Settings) -> "Deployment":
    """Blocks. Ray takes over SIGTERM. Raises StartError."""
    if settings.ray_address is None:
        raise StartError("Name the cluster with --ray-address.")
    if settings.dedicated_gpus or ":" in settings.device:
        raise StartError(
            "With --ray-address, Ray chooses the GPUs. Leave out --dedicated-gpus, and the number "
            "in --device."
        )
    if find_spec("ray") is None:
        raise StartError(
            "--ray-address needs Ray, which is not installed. In kvgrove's folder, run: "
            'pip install ".[ray]"'
        )
    from kvgrove.cluster.ray.deployment import Deployment

    return Deployment(settings.ray_address, settings.ray_deployment)
