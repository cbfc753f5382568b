"""Mixtral: Mistral with a softmax router over a few large experts."""

from kvgrove.kernels.ops import Routing
from kvgrove.models.family import ExpertCount, Family
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.mlp import MixtureOfExperts, Router
from kvgrove.models.layers.model import Block
from kvgrove.models.weights.declarations import Naming


class Mixtral(Family, kw_only=True):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    default_eos_token_id = 2
    default_rope_theta = 1_000_000.0

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2

    def blocks(self, index: int) -> list[Block]:
        routing = Routing(self.num_experts_per_tok)
        router = Router(name=f"model.layers.{index}.mlp.gate", routing=routing)
        return self.pre_norm_blocks(index, self.attention(index), self.mixture(index, router))

    def mixture(self, index: int, router: Router) -> MixtureOfExperts:
        name = f"model.layers.{index}.mlp.experts"
        experts = self.experts(name, self.num_local_experts, self.intermediate_size, router.routing)
        return MixtureOfExperts(router, experts)

    def naming(self) -> Naming:
        renames = (
            (r"\.block_sparse_moe\.", ".mlp."),
            (r"\.w1\b", ".gate_proj"),
            (r"\.w3\b", ".up_proj"),
            (r"\.w2\b", ".down_proj"),
        )
        return Naming(renames)
