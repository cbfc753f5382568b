"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvgrove.kernels.ops import Routing
from kvgrove.models.family import FULL, LINEAR, ExpertCount, Family, Taps
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.mlp import MixtureOfExperts, Router, SquaredReluMLP
from kvgrove.models.layers.model import Block, Layer, PreNorm
from kvgrove.models.layers.recurrent import Mamba2
from kvgrove.models.layers.rope import Rope
from kvgrove.models.mamba_config import check_groups, read_dt_limits
from kvgrove.models.unsupported import Unsupported
from kvgrove.models.weights.declarations import Naming, Projection

_MLP, _EXPERTS = "mlp", "moe"
_LAYER_LETTERS = {"M": LINEAR, "*": FULL, "-": _MLP, "E": _EXPERTS}


class NemotronH(Family, kw_only=True):
    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    ships_own_code = True
    default_eos_token_id = 2
    known_layer_types = tuple(_LAYER_LETTERS.values())

    vocab_size: Count = 131072
    intermediate_size: Count = 21504
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 4096
    layer_norm_epsilon: Positive = 1e-5
    layers_block_type: Annotated[list[str], Meta(max_length=1024)] | None = None
    hybrid_override_pattern: Annotated[str, Meta(max_length=1024)] = "ME*-"
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    ssm_state_size: Count = 128
    n_groups: Count = 8
    conv_kernel: Taps = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_limit: list[Any] | None = None
    n_routed_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    # Older names of four keys above, which outrank those.
    mamba_n_groups: Count | None = None
    mamba_d_conv: Taps | None = None
    mamba_conv_bias: bool | None = None
    mamba_dt_limit: list[Any] | None = None

    def __post_init__(self) -> None:
        self.layer_types = self.layer_types or self.layers_block_type or self._pattern()
        self.num_hidden_layers = len(self.layer_types)
        self.rms_norm_eps = self.layer_norm_epsilon
        super().__post_init__()

    def blocks(self, index: int) -> list[Block]:
        return [PreNorm(self.layer_norm(index, "norm"), self._mixer(index))]

    def naming(self) -> Naming:
        """`mtp` predicts further tokens."""
        renames = (
            (r"^backbone\.", "model."),
            (r"^model\.embeddings\.", "model.embed_tokens."),
            (r"^model\.norm_f\.", "model.norm."),
            (r"\.mixer\.(?=[qkvo]_|attn\.|(kv|prob)_scale)", ".self_attn."),
        )
        return Naming(renames, unused=(r"mtp\..*",))

    def _pattern(self) -> list[str]:
        if not set(self.hybrid_override_pattern) <= _LAYER_LETTERS.keys():
            advice = f"A layer is one of {' '.join(_LAYER_LETTERS)}."
            raise Unsupported("hybrid_override_pattern", self.hybrid_override_pattern, advice)
        return [_LAYER_LETTERS[letter] for letter in self.hybrid_override_pattern]

    def _mixer(self, index: int) -> Layer:
        name, layer_type = f"model.layers.{index}.mixer", self.layer_type(index)
        if layer_type == LINEAR:
            return self._mamba(name)
        if layer_type == _MLP:
            return self._mlp(name, self.intermediate_size)
        if layer_type == _EXPERTS:
            return self._mixture(name)
        attention = self.attention(index)
        return replace(attention, rope=Rope(attention.head_dim, theta=None))

    def _mamba(self, name: str) -> Mamba2:
        groups = self.mamba_n_groups or self.n_groups
        check_groups("n_groups", groups, self.mamba_num_heads)
        conv_bias = self.use_conv_bias if self.mamba_conv_bias is None else self.mamba_conv_bias
        dt_limits = read_dt_limits("time_step_limit", self.mamba_dt_limit or self.time_step_limit)
        return Mamba2(
            name=name,
            num_heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            groups=groups,
            state_size=self.ssm_state_size,
            taps=self.mamba_d_conv or self.conv_kernel,
            eps=self.layer_norm_epsilon,
            bias=self.use_bias,
            conv_bias=conv_bias,
            dt_limits=dt_limits,
        )

    def _mlp(self, name: str, size: int) -> SquaredReluMLP:
        return SquaredReluMLP(name=name, intermediate_size=size, bias=self.mlp_bias)

    def _mixture(self, name: str) -> MixtureOfExperts:
        routing = Routing(
            self.num_experts_per_tok,
            uses_sigmoid=True,
            normalizes=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            top_groups=self.topk_group,
        )
        bias = f"{name}.gate.e_score_correction_bias"
        count, size = self.n_routed_experts, self.moe_intermediate_size
        experts = self.experts(f"{name}.experts", count, size, routing)
        hidden, latent, projections = self.hidden_size, self.moe_latent_size, None
        if latent is not None:
            projections = (
                Projection(f"{name}.fc1_latent_proj", hidden, latent, self.mlp_bias),
                Projection(f"{name}.fc2_latent_proj", latent, hidden, self.mlp_bias),
            )
        return MixtureOfExperts(
            Router(name=f"{name}.gate", routing=routing, selection_bias=bias),
            replace(experts, glu=None, hidden_size=latent or hidden),
            self._mlp(f"{name}.shared_experts", self.moe_shared_expert_intermediate_size),
            latent=projections,
        )
