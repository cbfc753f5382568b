"""Picks the sampler for a back end. Triton is imported only when chosen."""

from kvgrove.engine.sampling.sampler import Sampler, sample_with_torch
from kvgrove.models.decoder import Decoder


def select_sampler(decoder: Decoder, sequences: int) -> Sampler:
    """For up to `sequences` that run at once. Only the leader samples, so only it takes memory."""
    if decoder.backend.name != "triton" or decoder.group.rank != 0:
        return sample_with_torch
    from kvgrove.engine.sampling.triton_sampler import TritonSampler

    return TritonSampler(decoder.backend.device, decoder.config.vocab_size, sequences)
