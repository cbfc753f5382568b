"""The base of the model families: the keys of config.json that they share, and their meaning."""

import json
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from kvgrove.models.folder.files import Count, Positive
from kvgrove.models.layers.attention import Attention
from kvgrove.models.layers.mlp import GatedMLP
from kvgrove.models.layers.model import Block, Layer, Model
from kvgrove.models.layers.rope import LinearScaling, Llama3Scaling, Rope
from kvgrove.models.weights.declarations import RMSNorm

LayerCount = Annotated[int, Meta(gt=0, le=1024)]
ROPE_TYPES = ("default", "linear", "llama3")
Window = Annotated[int, Meta(ge=0)]


class Unsupported(Exception):
    """A key of config.json has a value that kvgrove would run wrongly."""

    def __init__(self, key: str, value: object, advice: str = "") -> None:
        shown = json.dumps(value)
        if len(shown) > 200:
            shown = shown[:200] + "…"
        super().__init__(f"{key} = {shown} is not supported. {advice}".rstrip())


class Family(Struct, kw_only=True):
    """A family's config.json. Its fields are the keys that are read.

    A default is what transformers assumes for an absent key, which differs from one that is null.
    A subclass overrides the defaults that differ, adds its own keys, and defines `blocks`.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    default_eos_token_id: ClassVar[int | None] = None
    default_rope_theta: ClassVar[float] = 10000.0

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
    sliding_window: Window | None = None
    layer_types: list[str] | None = None

    def __post_init__(self) -> None:
        for layer_type in self.layer_types or ():
            if layer_type not in ("full_attention", "sliding_attention"):
                raise Unsupported("layer_types", layer_type)
        self.check_one_for_each_layer("layer_types", self.layer_types)

    def blocks(self, index: int) -> list[Block]:
        """The blocks of the checkpoint's layer `index`."""
        raise NotImplementedError

    def model(self) -> Model:
        layers = range(self.num_hidden_layers)
        return Model(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            tied_embeddings=self.tie_word_embeddings,
            blocks=[block for index in layers for block in self.blocks(index)],
            final_norm=self.norm("model.norm"),
        )

    def pre_norm_blocks(self, index: int, attention: Layer, mlp: Layer) -> list[Block]:
        return [
            Block(self.norm(f"model.layers.{index}.input_layernorm"), attention),
            Block(self.norm(f"model.layers.{index}.post_attention_layernorm"), mlp),
        ]

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.hidden_size, self.rms_norm_eps)

    def mlp(self, index: int, *, bias: bool = False) -> GatedMLP:
        name = f"model.layers.{index}.mlp"
        return GatedMLP(name=name, intermediate_size=self.intermediate_size, bias=bias)

    def attention(self, index: int, *, bias: bool = False) -> Attention:
        """As the shared keys give it. A family changes the rest with `dataclasses.replace`."""
        num_heads = self.num_attention_heads
        num_kv_heads = self.num_key_value_heads or num_heads
        head_dim = self.head_dim or self.hidden_size // num_heads
        if num_heads % num_kv_heads:
            advice = f"It must divide num_attention_heads, which is {num_heads}."
            raise Unsupported("num_key_value_heads", num_kv_heads, advice)
        if head_dim == 0 or head_dim % 2:
            raise Unsupported("head_dim", head_dim, "Rotary heads have a positive, even size.")
        return Attention(
            name=f"model.layers.{index}.self_attn",
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            rope=self._rope(head_dim),
            scale=head_dim**-0.5,
            qkv_bias=bias,
            output_bias=bias,
            window=self.window(index) or None,
        )

    def window(self, index: int) -> int | None:
        """The sliding window of the layer `index`, in tokens."""
        return self.sliding_window

    def check_one_for_each_layer(self, key: str, values: list[Any] | None) -> None:
        if values is not None and len(values) < self.num_hidden_layers:
            advice = f"It needs an entry for each of the {self.num_hidden_layers} layers."
            raise Unsupported(key, values, advice)

    def _rope(self, head_dim: int) -> Rope:
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        options = dict(self.rope_scaling or self.rope_parameters or {})
        old_type = options.pop("type", "default")
        rope_type = options.pop("rope_type", old_type)
        if rope_type not in ROPE_TYPES:
            raise Unsupported(f"{key}.rope_type", rope_type, f"Supported: {', '.join(ROPE_TYPES)}.")
        if (partial := options.pop("partial_rotary_factor", None)) not in (None, 1):
            raise Unsupported(f"{key}.partial_rotary_factor", partial)
        # A rope_scaling added by hand to a new folder keeps the theta of its rope_parameters.
        theta = options.pop("rope_theta", (self.rope_parameters or {}).get("rope_theta"))
        if theta is None:
            theta = self.rope_theta or self.default_rope_theta
        theta = _convert(f"{key}.rope_theta", theta, Positive)

        for name, value in options.items():
            if name not in Llama3Scaling.__struct_fields__:
                raise Unsupported(f"{key}.{name}", value)
        if rope_type == "linear":
            return Rope(head_dim, theta, _convert(key, options, LinearScaling))
        if rope_type == "llama3":
            options.setdefault("original_max_position_embeddings", self.max_position_embeddings)
            return Rope(head_dim, theta, _convert(key, options, Llama3Scaling))
        if options.get("factor") not in (None, 1):
            raise Unsupported(f"{key}.factor", options["factor"], "It needs a rope_type.")
        return Rope(head_dim, theta)


def _convert(key: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise Unsupported(key, value, f"{error}.") from error
