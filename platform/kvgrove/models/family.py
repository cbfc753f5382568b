"""The base of the model families: the keys of config.json that they share, and their meaning."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from kvgrove.kernels.ops import GLU, Activation, Routing
from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.graph import HeadNorms
from kvgrove.models.layers.attention import Attention
from kvgrove.models.layers.mlp import GatedMLP
from kvgrove.models.layers.model import Block, Layer, Model, PreNorm
from kvgrove.models.layers.rope import Rope
from kvgrove.models.rope_config import read_rope
from kvgrove.models.unsupported import Unsupported
from kvgrove.models.weights.declarations import ExpertWeights, Naming, RMSNorm, Vector

LayerCount = Annotated[int, Meta(gt=0, le=1024)]
ExpertCount = Annotated[int, Meta(gt=0, le=4096)]
Size = Annotated[int, Meta(ge=0, lt=2**31)]
Taps = Annotated[int, Meta(ge=2, le=16)]  # of a short convolution
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_OLD_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}


class Family(Struct, kw_only=True):
    """A family's config.json. Its fields are the keys that are read.

    A default is what transformers assumes for an absent key, which differs from one that is null.
    A subclass overrides the defaults that differ, adds its own keys, and defines `blocks`.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    # The architecture of checkpoints that have this family's keys under `text_config`.
    multimodal_architecture: ClassVar[str | None] = None
    ships_own_code: ClassVar[bool] = False  # its `auto_map` names code that equals transformers'
    default_dtype: ClassVar[str] = "float32"  # of a checkpoint whose config names none
    overflows_float16: ClassVar[bool] = False  # its activations can pass 65,504
    default_eos_token_id: ClassVar[int | None] = None
    default_rope_theta: ClassVar[float] = 10000.0
    known_layer_types: ClassVar[tuple[str, ...]] = (FULL, SLIDING)
    norm_offset: ClassVar[float] = 0.0  # 1 if a norm's weight is stored as its difference from 1

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    sliding_window: Size | None = None
    layer_types: list[str] | None = None

    def __post_init__(self) -> None:
        for layer_type in self.layer_types or ():
            if _OLD_LAYER_TYPES.get(layer_type, layer_type) not in self.known_layer_types:
                raise Unsupported("layer_types", layer_type)
        self.check_one_for_each_layer("layer_types", self.layer_types)

    def blocks(self, index: int) -> list[Block]:
        """The blocks of the checkpoint's layer `index`."""
        raise NotImplementedError

    def model(self) -> Model:
        layers = range(self.num_hidden_layers)
        layer_types = [self.layer_type(index) for index in layers]
        if FULL not in layer_types and SLIDING not in layer_types:
            advice = "At least one layer must be an attention layer."
            raise Unsupported("layer_types", layer_types, advice)
        return Model(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            tied_embeddings=self.tie_word_embeddings,
            blocks=[block for index in layers for block in self.blocks(index)],
            final_norm=self.norm("model.norm"),
            naming=self.naming(),
        )

    def naming(self) -> Naming:
        return Naming()

    def pre_norm_blocks(self, index: int, attention: Layer, mlp: Layer) -> list[Block]:
        return [
            PreNorm(self.layer_norm(index, "input_layernorm"), attention),
            PreNorm(self.layer_norm(index, "post_attention_layernorm"), mlp),
        ]

    def sandwich_blocks(
        self, index: int, attention: Layer, mlp: Layer, post_eps: float | None = None
    ) -> list[Block]:
        """With a norm after each layer too."""
        after_attention = self.layer_norm(index, "post_attention_layernorm", post_eps)
        after_mlp = self.layer_norm(index, "post_feedforward_layernorm", post_eps)
        return [
            PreNorm(self.layer_norm(index, "input_layernorm"), attention, after_attention),
            PreNorm(self.layer_norm(index, "pre_feedforward_layernorm"), mlp, after_mlp),
        ]

    def norm(self, name: str, size: int | None = None, eps: float | None = None) -> RMSNorm:
        weight = Vector(f"{name}.weight", size or self.hidden_size, self.norm_offset)
        return RMSNorm(weight, eps or self.rms_norm_eps)

    def layer_norm(self, index: int, name: str, eps: float | None = None) -> RMSNorm:
        return self.norm(f"model.layers.{index}.{name}", eps=eps)

    def head_norms(self, attention: Attention) -> HeadNorms:
        query = self.norm(f"{attention.name}.q_norm", attention.head_dim)
        return HeadNorms(query, self.norm(f"{attention.name}.k_norm", attention.head_dim))

    def mlp(self, index: int, *, bias: bool = False, glu: GLU = Activation.SILU) -> GatedMLP:
        name = f"model.layers.{index}.mlp"
        return GatedMLP(name=name, intermediate_size=self.intermediate_size, bias=bias, glu=glu)

    def experts(self, name: str, count: int, size: int, routing: Routing) -> ExpertWeights:
        """`count` experts of this intermediate size, having checked that `routing` fits them."""
        group_size, remainder = divmod(count, routing.groups)
        if routing.groups > 1 and (remainder or group_size < 2):
            advice = f"It must divide the {count} experts into groups of two or more."
            raise Unsupported("n_group", routing.groups, advice)
        if routing.top_groups > routing.groups or routing.top_k > routing.top_groups * group_size:
            advice = "That many experts are not there to choose from."
            raise Unsupported("num_experts_per_tok", routing.top_k, advice)
        return ExpertWeights(
            name=name, count=count, hidden_size=self.hidden_size, intermediate_size=size
        )

    def attention(self, index: int, *, bias: bool = False) -> Attention:
        """As the shared keys give it. A family changes the rest with `dataclasses.replace`."""
        num_heads, num_kv_heads, head_dim = self.head_shape(index)
        if num_heads % num_kv_heads:
            advice = f"It must divide num_attention_heads, which is {num_heads}."
            raise Unsupported("num_key_value_heads", num_kv_heads, advice)
        if head_dim == 0 or head_dim % 2:
            raise Unsupported("head_dim", head_dim, "Rotary heads have a positive, even size.")
        window = self.window(index)
        return Attention(
            name=f"model.layers.{index}.self_attn",
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            rope=self._rope(index, head_dim),
            scale=head_dim**-0.5,
            qkv_bias=bias,
            output_bias=bias,
            window=window if window and window < self.max_position_embeddings else None,
        )

    def head_shape(self, index: int) -> tuple[int, int, int]:
        """The number of query heads, the number of KV heads, and their size."""
        heads = self.num_attention_heads
        return heads, self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads

    def layer_type(self, index: int) -> str:
        name = self.layer_types[index] if self.layer_types else self.default_layer_type(index)
        return _OLD_LAYER_TYPES.get(name, name)

    def default_layer_type(self, index: int) -> str:
        return SLIDING

    def window(self, index: int) -> int | None:
        """The sliding window of the layer `index`, in tokens."""
        return self.sliding_window if self.layer_type(index) == SLIDING else None

    def rope_options(self, index: int) -> dict[str, Any]:
        """The layer's RoPE parameters, in the form of transformers' `rope_parameters`."""
        # A rope_scaling added by hand to a new folder keeps the theta of its rope_parameters.
        theta = (self.rope_parameters or {}).get("rope_theta")
        if theta is None:
            theta = self.rope_theta or self.default_rope_theta
        return {"rope_theta": theta} | (self.rope_scaling or self.rope_parameters or {})

    def rope_options_by_type(self, index: int, defaults: dict[str, Any]) -> dict[str, Any]:
        """For families whose `rope_parameters` have an entry for each layer type."""
        layer_type = self.layer_type(index)
        options = (self.rope_parameters or defaults).get(layer_type)
        if not isinstance(options, dict):
            advice = f"It needs an object for {layer_type}."
            raise Unsupported("rope_parameters", self.rope_parameters, advice)
        return {"rope_theta": defaults[layer_type]["rope_theta"]} | options

    def check_one_for_each_layer(self, key: str, values: list[Any] | None) -> None:
        if values is not None and len(values) < self.num_hidden_layers:
            advice = f"It needs an entry for each of the {self.num_hidden_layers} layers."
            raise Unsupported(key, values, advice)

    def _rope(self, index: int, head_dim: int) -> Rope:
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        return read_rope(key, self.rope_options(index), head_dim, self.max_position_embeddings)
