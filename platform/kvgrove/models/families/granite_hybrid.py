"""Granite 4: Granite 3's factors, mostly Mamba-2 layers, and a shared MLP beside any experts."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvgrove.kernels.ops import Routing
from kvgrove.models.families.granite import Granite
from kvgrove.models.family import FULL, LINEAR, Taps
from kvgrove.models.folder.files import Count
from kvgrove.models.layers.mlp import GatedMLP, MixtureOfExperts, Router
from kvgrove.models.layers.model import Block, Layer
from kvgrove.models.layers.recurrent import Mamba2
from kvgrove.models.layers.rope import Rope
from kvgrove.models.mamba_config import check_groups, read_dt_limits
from kvgrove.models.unsupported import Unsupported
from kvgrove.models.weights.declarations import Naming


class GraniteHybrid(Granite, kw_only=True):
    model_type = "granitemoehybrid"
    architecture = "GraniteMoeHybridForCausalLM"
    known_layer_types = (FULL, LINEAR)

    position_embedding_type: Literal["rope", "nope"] | None = None
    shared_intermediate_size: Count = 1024
    num_local_experts: Annotated[int, Meta(ge=0, le=4096)] = 8
    num_experts_per_tok: Annotated[int, Meta(ge=0, le=4096)] = 2
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Taps = 4
    mamba_expand: Count = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: list[Any] | None = None

    def blocks(self, index: int) -> list[Block]:
        is_mamba = self.layer_type(index) == LINEAR
        mixer = self._mamba(index) if is_mamba else self._attention(index)
        return self.pre_norm_blocks(index, mixer, self._feed_forward(f"model.layers.{index}"))

    def default_layer_type(self, index: int) -> str:
        return LINEAR

    def naming(self) -> Naming:
        renames = (
            (r"\.shared_mlp\.input_linear\.", ".shared_mlp.gate_up_proj."),
            (r"\.shared_mlp\.output_linear\.", ".shared_mlp.down_proj."),
            (r"\.input_linear(\.weight)?", ".experts.gate_up_proj"),
            (r"\.output_linear(\.weight)?", ".experts.down_proj"),
            (r"\.router\.layer\.", ".router."),
        )
        return Naming(renames)

    def _attention(self, index: int) -> Layer:
        attention = self.attention(index, bias=self.attention_bias)
        if self.position_embedding_type != "rope":
            attention = replace(attention, rope=Rope(attention.head_dim, theta=None))
        return replace(attention, scale=self.attention_multiplier)

    def _mamba(self, index: int) -> Mamba2:
        size = self.mamba_expand * self.hidden_size
        if size % self.mamba_n_heads:
            advice = f"It must divide mamba_expand * hidden_size, which is {size}."
            raise Unsupported("mamba_n_heads", self.mamba_n_heads, advice)
        check_groups("mamba_n_groups", self.mamba_n_groups, self.mamba_n_heads)
        return Mamba2(
            name=f"model.layers.{index}.mamba",
            num_heads=self.mamba_n_heads,
            head_dim=size // self.mamba_n_heads,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            eps=self.rms_norm_eps,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
            dt_limits=read_dt_limits("time_step_limit", self.time_step_limit),
        )

    def _feed_forward(self, layer: str) -> Layer:
        size = self.shared_intermediate_size
        shared = GatedMLP(name=f"{layer}.shared_mlp", intermediate_size=size, is_fused=True)
        if not self.num_local_experts:
            return shared
        if not self.num_experts_per_tok:
            raise Unsupported("num_experts_per_tok", 0, "The model has experts to choose from.")
        name, routing = f"{layer}.block_sparse_moe", Routing(self.num_experts_per_tok)
        count = self.num_local_experts
        experts = self.experts(f"{name}.experts", count, self.intermediate_size, routing)
        return MixtureOfExperts(Router(name=f"{name}.router", routing=routing), experts, shared)
