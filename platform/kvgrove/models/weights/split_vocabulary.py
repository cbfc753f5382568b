"""A vocabulary whose rows are divided among the ranks, acting as the whole on each."""

from torch import Tensor
from torch.nn.functional import pad

from kvgrove.kernels.interface import Vocabulary
from kvgrove.models.group import Group


class SplitVocabulary(Vocabulary):
    """No shape depends on the token ids, so a CUDA graph can hold both operations."""

    def __init__(self, part: Vocabulary, token_ids: range, vocab_size: int, group: Group) -> None:
        self._part = part
        self._token_ids = token_ids
        self._vocab_size = vocab_size
        self._group = group

    def embed(self, token_ids: Tensor) -> Tensor:
        offsets = token_ids - self._token_ids.start
        nearest = offsets.clamp(0, len(self._token_ids) - 1)
        rows = self._part.embed(nearest).masked_fill_((offsets != nearest)[:, None], 0)
        return self._group.all_reduce(rows)

    def logits(self, x: Tensor) -> Tensor:
        own = self._part.logits(x)
        if missing := -(-self._vocab_size // self._group.size) - own.shape[1]:
            own = pad(own, (0, missing))  # the last rank's part may be short
        parts = self._group.gather(own)  # [ranks, T, ids of a rank]
        return parts.transpose(0, 1).flatten(1)[:, : self._vocab_size].contiguous()
