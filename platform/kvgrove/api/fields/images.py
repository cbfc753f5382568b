"""What every dialect does with an image, which no served model can see."""

from kvgrove.gateway.refusal import Cause, Refusal, shown
from kvgrove_tenants.directory.config import TenantConfig

IMAGE_PLACEHOLDER = "[An image was left out here: this model reads only text.]"


def image_text(path: str, part_type: str, config: TenantConfig) -> str:
    """The text that stands for the image at `path`, or a `Refusal`."""
    if config.on_image == "placeholder":
        return IMAGE_PLACEHOLDER
    raise Refusal(
        Cause.UNSUPPORTED,
        f"`{path}` is an image ({shown(part_type)}), and this model reads only text. Leave it out, "
        "or ask the operator to set your tenant's `on_image` to `placeholder`.",
        path,
    )
