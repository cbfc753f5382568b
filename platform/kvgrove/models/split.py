"""Makes a rank's part of a matrix act as the whole, so that the decoder need not know of ranks."""

from torch import Tensor
from torch.nn.functional import pad

from kvgrove.kernels.interface import Backend, Linear, Vocabulary
from kvgrove.models.group import Group
from kvgrove.models.sharding import Shard


def added_up(part: Linear, group: Group) -> Linear:
    """For a product that is split by its inputs."""
    return part if group.size == 1 else lambda x: group.add_up(part(x))


def whole_vocabulary(rows: Tensor, backend: Backend, shard: Shard, group: Group) -> Vocabulary:
    if group.size == 1:
        return backend.vocabulary(rows)
    if missing := len(shard.token_ids) - len(rows):
        rows = pad(rows, (0, 0, 0, missing))
    return _SplitVocabulary(backend.vocabulary(rows), shard, group)


class _SplitVocabulary(Vocabulary):
    """No shape depends on the token ids, so a CUDA graph can hold both operations."""

    def __init__(self, part: Vocabulary, shard: Shard, group: Group) -> None:
        self._part = part
        self._token_ids = shard.token_ids
        self._vocab_size = shard.config.vocab_size
        self._group = group

    def embed(self, token_ids: Tensor) -> Tensor:
        offsets = token_ids - self._token_ids.start
        nearest = offsets.clamp(0, len(self._token_ids) - 1)
        rows = self._part.embed(nearest).masked_fill_((offsets != nearest)[:, None], 0)
        return self._group.add_up(rows)

    def logits(self, x: Tensor) -> Tensor:
        parts = self._group.gather(self._part.logits(x))  # [ranks, T, ids of a rank]
        return parts.transpose(0, 1).flatten(1)[:, : self._vocab_size].contiguous()
