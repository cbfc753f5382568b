"""The tensors that a checkpoint has for one matrix, under the names of a linear layer's."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.models.weights.checkpoint import Checkpoint
from kvgrove.models.weights.files import FLOAT_TYPES, StoredTensor
from kvgrove.models.weights.schemes import Tile


@dataclass(frozen=True)
class StoredMatrix:
    """A linear layer. A `suffix` is the last part of a tensor's name, such as "weight_scale"."""

    checkpoint: Checkpoint
    name: str
    shape: tuple[int, int]  # outputs, inputs

    def peek(self, suffix: str) -> StoredTensor | None:
        """Claims nothing."""
        stored = self.checkpoint.tensors.get(self._tensor_name(suffix))
        return None if stored is None else self._own_part(stored)

    def claim(
        self, suffix: str, shape: Sequence[int] | None, dtypes: Collection[str] = FLOAT_TYPES
    ) -> StoredTensor:
        """Raises StartError unless it is there, of one of these types, and of this shape if any."""
        stored = self._own_part(self.checkpoint.claim(self._tensor_name(suffix), None, dtypes))
        if shape is not None:
            stored.check_shape(shape)
        return stored

    def claim_if_zero(self, suffix: str, dtypes: Collection[str]) -> None:
        """For a tensor that some exporters save although the layer has no use for it."""
        stored = self.peek(suffix)
        if stored is not None and stored.dtype in dtypes and not stored.read().float().any():
            self.claim(suffix, None, dtypes)

    def tile_of(self, scales: StoredTensor, grid: tuple[int, ...]) -> Tile:
        """The tile of which `grid` cover the matrix. Only the config tells a last short one's."""
        for tile in self.checkpoint.tiles:
            if tile.grid(self.shape) == grid:
                return tile
        raise self.unreadable(
            f"its scales have the shape {list(scales.shape)}, which fits neither its "
            f"{list(self.shape)} weights nor a group or block size in the config"
        )

    def find_scales(self, suffix: str, dtypes: Collection[str] = FLOAT_TYPES) -> "TileValues":
        stored = self.claim(suffix, None, dtypes)
        # Exporters leave out a dimension of one, or add some: [rows, 1, columns, 1].
        shape = stored.shape[::2] if len(stored.shape) == 4 else stored.shape
        tile = self.tile_of(stored, (*shape, 1, 1)[: max(len(shape), 2)])
        return TileValues(stored.read, tile, self.shape)

    def unreadable(self, reason: str) -> StartError:
        folder = self.checkpoint.folder
        return StartError(f"The quantised weight {self.name} in {folder} cannot be read: {reason}.")

    def _tensor_name(self, suffix: str) -> str:
        return f"{self.name}.{suffix}"

    def _own_part(self, stored: StoredTensor) -> StoredTensor:
        return stored


@dataclass(frozen=True)
class FusedMatrix(StoredMatrix):
    """One expert's part of tensors whose first dimension is the expert."""

    expert: int
    expert_count: int
    is_transposed: bool  # its tensors have the inputs before the outputs

    def _tensor_name(self, suffix: str) -> str:
        """After "down_proj" comes "_weight_scale" or just "_scale"."""
        name = f"{self.name}_{suffix}"
        is_short = suffix.startswith("weight") and name not in self.checkpoint.tensors
        return self.name + suffix.removeprefix("weight") if is_short else name

    def _own_part(self, stored: StoredTensor) -> StoredTensor:
        if stored.shape in ((), (1,)):
            return stored  # one scale for all the experts
        stored.check_shape((self.expert_count, *stored.shape[1:]))
        part = stored.select(self.expert)
        return part.transposed() if self.is_transposed and len(part.shape) == 2 else part


@dataclass(frozen=True)
class TileValues:
    """A scale or a zero point for each tile of a matrix."""

    read_tiles: Callable[[], Tensor]
    tile: Tile
    matrix_shape: tuple[int, int]

    @property
    def grid(self) -> tuple[int, int]:
        return self.tile.grid(self.matrix_shape)

    @property
    def group_size(self) -> int:
        inputs = self.matrix_shape[1]
        return min(self.tile.columns or inputs, inputs)

    def read(self) -> Tensor:
        """[outputs, groups]"""
        values, outputs = self.read_tiles().reshape(self.grid), self.matrix_shape[0]
        if self.tile.rows == 1:
            return values
        return values[:, None].expand(-1, self.tile.rows or outputs, -1).flatten(0, 1)[:outputs]
