"""The layers that keep a recurrent state in place of KV: gated delta net, Mamba-2 and LFM2's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvgrove.kernels.ops import Activation, Value
from kvgrove.models.graph import Graph, ScanHeads
from kvgrove.models.weights.declarations import Projection, RMSNorm, Section, Split, Vector


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """out_proj(norm(delta_rule(conv(q, k, v), b, a)) * silu(z)), with a norm for each head."""

    name: str
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    # The checkpoint has in_proj_qkvz and in_proj_ba, whose rows are grouped by key head.
    is_interleaved: bool = False

    def emit(self, graph: Graph, x: Value) -> Value:
        keys = Split(self.key_heads, f"{self.key_heads} linear key heads", replicates=True)
        values = Split(self.value_heads, f"{self.value_heads} linear value heads")
        heads = _scan_heads(self.name, keys, values, self.key_dim, self.value_dim)
        key_size, value_size = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        columns = _in_a_row((key_size, keys), (key_size, keys), (value_size, values))
        if self.is_interleaved:
            qkv, z, ba = self._interleaved_inputs(x.width, heads)
        else:
            qkv, z, ba = self._separate_inputs(x.width, heads, columns)

        projected = graph.column_parallel(x, [qkv])
        gates = graph.column_parallel(x, ba, is_float32=True)
        output_gate = graph.column_parallel(x, [z])
        weight, _ = _convolution_weights(f"{self.name}.conv1d", columns, self.taps)
        convolved = graph.convolve(projected, weight, None, Activation.SILU)
        result = graph.delta_rule(convolved, gates, heads)

        for_each_head = (Section(0, self.value_dim, values, repeats=self.value_heads),)
        norm_weight = Vector(f"{self.name}.norm.weight", self.value_dim, sections=for_each_head)
        graph.norm_groups(result, self.value_dim, RMSNorm(norm_weight, self.eps))
        graph.gate(result, output_gate, Activation.SILU)
        output = Projection(f"{self.name}.out_proj", value_size, x.width, split=values)
        return graph.all_reduce(graph.row_parallel(result, output))

    def _separate_inputs(
        self, inputs: int, heads: ScanHeads, columns: tuple[Section, ...]
    ) -> tuple[Projection, Projection, list[Projection]]:
        """The projections to [q, k, v], to z and to [b, a]."""
        name, qkv_size = f"{self.name}.in_proj", sum(each.size for each in columns)
        qkv = Projection(f"{name}_qkv", inputs, qkv_size, sections=columns)
        z = Projection(f"{name}_z", inputs, self.value_heads * self.value_dim, split=heads.values)
        b = Projection(f"{name}_b", inputs, self.value_heads, split=heads.values)
        return qkv, z, [b, replace(b, name=f"{name}_a")]

    def _interleaved_inputs(
        self, inputs: int, heads: ScanHeads
    ) -> tuple[Projection, Projection, list[Projection]]:
        def fused(name: str, *sizes: tuple[int, Split]) -> Projection:
            stride = sum(size for size, _ in sizes)
            sections = [
                replace(each, repeats=self.key_heads, stride=stride) for each in _in_a_row(*sizes)
            ]
            return Projection(name, inputs, self.key_heads * stride, sections=tuple(sections))

        group = self.value_heads // self.key_heads
        key, value = (self.key_dim, heads.keys), (group * self.value_dim, heads.values)
        qkvz = fused(f"{self.name}.in_proj_qkvz", key, key, value, value)
        ba = fused(f"{self.name}.in_proj_ba", (group, heads.values), (group, heads.values))
        qkv = replace(qkvz, sections=qkvz.sections[:3])
        return qkv, replace(qkvz, sections=qkvz.sections[3:]), [ba]


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    """out_proj(norm(scan(conv(x, B, C), dt) * silu(z))), with a norm for each group of heads."""

    name: str
    num_heads: int
    head_dim: int
    groups: int  # the heads of a group share B and C
    state_size: int
    taps: int
    eps: float
    bias: bool
    conv_bias: bool
    dt_limits: tuple[float, float]

    def emit(self, graph: Graph, x: Value) -> Value:
        # A norm covers whole groups of one rank, or else the only group, on all ranks.
        groups = Split(self.groups, f"{self.groups} Mamba groups", replicates=self.groups == 1)
        values = Split(self.num_heads, f"{self.num_heads} Mamba heads")
        heads = _scan_heads(self.name, groups, values, self.state_size, self.head_dim)
        size = self.num_heads * self.head_dim
        inner, keys = (size, values), (self.groups * self.state_size, groups)
        z, *xbc, dt = _in_a_row(inner, inner, keys, keys, (self.num_heads, values))
        in_proj = Projection(f"{self.name}.in_proj", x.width, dt.start + dt.size, self.bias)

        # The checkpoint has [x, B, C], and a scan takes [C, B, x].
        projected = graph.column_parallel(x, [replace(in_proj, sections=tuple(xbc[::-1]))])
        steps = graph.column_parallel(x, [replace(in_proj, sections=(dt,))], is_float32=True)
        output_gate = graph.column_parallel(x, [replace(in_proj, sections=(z,))])
        columns = _in_a_row(inner, keys, keys)[::-1]
        weight, bias = _convolution_weights(f"{self.name}.conv1d", columns, self.taps)
        convolved = graph.convolve(
            projected, weight, bias if self.conv_bias else None, Activation.SILU
        )
        skip = Vector(f"{self.name}.D", self.num_heads, split=values)
        result = graph.mamba2(convolved, steps, heads, skip, self.dt_limits)

        graph.gate(result, output_gate, Activation.SILU)
        norm = RMSNorm(Vector(f"{self.name}.norm.weight", size, split=values), self.eps)
        if self.groups < graph.size:
            graph.norm_columns(result, 0, norm)
        else:
            graph.norm_groups(result, size // self.groups, norm)
        output = Projection(f"{self.name}.out_proj", size, x.width, self.bias, values)
        return graph.all_reduce(graph.row_parallel(result, output))


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
    """out_proj(C * conv(B * x)), where in_proj gives [B, C, x]."""

    name: str
    taps: int
    bias: bool

    def emit(self, graph: Graph, x: Value) -> Value:
        size = x.width
        channels = size, Split(size, f"hidden_size of {size}")
        b, c, inner = _in_a_row(channels, channels, channels)
        in_proj = Projection(f"{self.name}.in_proj", size, 3 * size, self.bias)
        product = graph.column_parallel(
            x, [replace(in_proj, sections=(b, inner))], glu=Activation.IDENTITY
        )
        output_gate = graph.column_parallel(x, [replace(in_proj, sections=(c,))])
        weight, bias = _convolution_weights(f"{self.name}.conv", _in_a_row(channels), self.taps)
        result = graph.convolve(product, weight, bias if self.bias else None, Activation.IDENTITY)
        graph.gate(result, output_gate, Activation.IDENTITY)
        output = Projection(f"{self.name}.out_proj", size, size, self.bias, b.split)
        return graph.all_reduce(graph.row_parallel(result, output))


def _in_a_row(*sizes: tuple[int, Split]) -> tuple[Section, ...]:
    """Sections of these sizes, one after another."""
    sections = []
    start = 0
    for size, split in sizes:
        sections.append(Section(start, size, split))
        start += size
    return tuple(sections)


def _convolution_weights(name: str, columns: Sequence[Section], taps: int) -> tuple[Vector, Vector]:
    """Its weight, and the bias that it may have."""
    size, sections = sum(each.size for each in columns), tuple(columns)
    weight = Vector(f"{name}.weight", size, sections=sections, taps=taps)
    return weight, Vector(f"{name}.bias", size, sections=sections)


def _scan_heads(name: str, keys: Split, values: Split, key_dim: int, value_dim: int) -> ScanHeads:
    return ScanHeads(
        keys=keys,
        values=values,
        key_dim=key_dim,
        value_dim=value_dim,
        a_log=Vector(f"{name}.A_log", values.units, split=values),
        dt_bias=Vector(f"{name}.dt_bias", values.units, split=values),
    )
