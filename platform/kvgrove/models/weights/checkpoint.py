"""A checkpoint's tensors under their declared names, and which of them the model has claimed."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from kvgrove.errors import StartError
from kvgrove.models.config import ModelConfig
from kvgrove.models.weights.files import FLOAT_TYPES, StoredTensor, list_tensors
from kvgrove.models.weights.schemes import PER_CHANNEL, PER_TENSOR

_NEVER_LOADED = (
    # Old versions of transformers saved the rotary frequencies, which follow from the config.
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)",
    r".*\.[kv]_scale",  # only an fp8 KV cache reads them
    # Static scales of activations. Where those are quantised, each token gets its own scale.
    r".*[._](input|activation)_(scale|scale_ub|global_scale|zero_point)",
    r".*_proj\.output_(scale|zero_point)",
    r".*\.self_attn\.(\w+\.)?((q|kv|prob)_scale|[qkv]_zero_point)",
    r".*\.self_attn\.[kv]_proj\.[kv]_bias",
)


class Checkpoint:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.folder = folder
        self.quantization = config.quantization
        # The tiles that a quantised matrix may have.
        self.tiles = [*(each.tile for each in config.quantization.schemes), PER_CHANNEL, PER_TENSOR]
        naming = config.model.naming
        self.tensors: dict[str, StoredTensor] = {}
        for name, tensor in list_tensors(folder).items():
            if (other := self.tensors.setdefault(naming.rename(name), tensor)) is not tensor:
                raise StartError(f"{folder} has one weight twice: {other.name} and {tensor.name}.")
        unused = re.compile("|".join(_NEVER_LOADED + naming.unused))
        self._unclaimed = {name for name in self.tensors if not unused.fullmatch(name)}

    def claim(
        self, name: str, shape: Sequence[int] | None, dtypes: Collection[str] = FLOAT_TYPES
    ) -> StoredTensor:
        """Raises StartError unless it is there, of one of these types, and of this shape if any."""
        stored = self.tensors.get(name)
        if stored is None:
            raise StartError(
                f"The weight {name}, which config.json needs, is missing in {self.folder}."
            )
        if stored.dtype not in dtypes:
            raise StartError(
                f"The weight {stored.name} in {stored.path} has the type {stored.dtype}. "
                f"Supported: {', '.join(dtypes)}."
            )
        if shape is not None:
            stored.check_shape(shape)
        self._unclaimed.discard(name)
        return stored

    def check_all_claimed(self, architecture: str) -> None:
        if not self._unclaimed:
            return
        names = sorted(self.tensors[name].name for name in self._unclaimed)
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise StartError(
            f"{self.folder} has weights that this {architecture} config does not use, "
            f"so the model would run wrongly: {', '.join(names[:3])}{more}."
        )
