"""Linear layers whose weight is divided among the ranks."""

from collections.abc import Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tilewire import ops
from tilewire.nn.layers import fp8, quantized
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.layout import Layout, Ranges, select
from tilewire.nn.layers.operators import all_gather_for_shards, column_linear, local_linear, summed
from tilewire.nn.layers.replicas import require_same_weights, share_generators
from tilewire.nn.layers.tokens import SEQUENCE, Tokens
from tilewire.ops import Config
from tilewire.ops.config import config_as_list, require_config
from tilewire.ops.core import autocast, own_slice, shared
from tilewire.ops.matmul.common import vendor_can_run
from tilewire.runtime import World, require_world


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's name for a `Linear` whose weight is stored transposed."""
    return (type(module).__name__, type(module).__module__) == ("Conv1D", "transformers.pytorch_utils")


def features(linear: nn.Module) -> tuple[int, int]:
    """Those of the input and of the output."""
    layer: Any = linear
    return (layer.nx, layer.nf) if is_conv1d(linear) else (layer.in_features, layer.out_features)


def _new_linear(
    in_features: int, out_features: int, bias: bool, dtype: torch.dtype | None, world: World
) -> nn.Linear:
    """The same on every rank. Collective."""
    require_world(world)
    share_generators(world)
    if world.mode != "split":
        return nn.Linear(in_features, out_features, bias, dtype=dtype)
    # Threads draw from one generator, so only one of them may.
    drawn = nn.Linear(in_features, out_features, bias, dtype=dtype) if world.rank == 0 else None
    return cast(nn.Linear, world._exchange("a new layer", drawn)[0])


class ParallelLinear(ParallelLayer, nn.Linear):
    """It is a `Linear` so that libraries which look for those, such as peft, find it."""

    _ranges: Ranges  # this rank's features, of the side that is divided
    _fp8: fp8.Fp8 | None = None

    @property
    def _hf_tp_plan(self) -> str | None:
        """peft would shard the adapters of a DTensor. Given this plan, it leaves them whole and to us."""
        return "colwise_gather_output" if isinstance(self.weight, DTensor) else None

    def _adopt_linear(
        self, linear: Any, world: World, sequence_parallel: bool, config: Config | None, stays_whole: bool
    ) -> None:
        if not isinstance(linear, nn.Linear) and not is_conv1d(linear):
            raise TypeError(f"linear must be a torch.nn.Linear; got {type(linear)}")
        self._adopt(linear, world)
        require_config(type(self).__name__, config)
        self.in_features, self.out_features = features(linear)
        self.sequence_parallel, self.config, self._tokens = sequence_parallel, config, Tokens(world)
        self._is_transposed, self._stays_whole = is_conv1d(linear), stays_whole
        self._needs_our_gemm = bool(config and config.batch_invariant) or not vendor_can_run(world._launcher)
        # Whether `weight` and `bias` are ready to multiply by, and whether nothing else is to be done.
        self._is_direct = not (self._is_transposed or stays_whole)
        self._is_plain = world.size == 1 and config is None and self._is_direct and not self._needs_our_gemm
        if stays_whole:  # a small weight, which each rank cuts as it uses it
            self.weight, self.bias = linear.weight, linear.bias
        if quantized.is_quantized(linear):
            quantized.require_block_scales(linear, ["weight"], world)
            self._multiply_in_fp8(by_block=True)

    def _multiply_in_fp8(self, by_block: bool) -> None:
        self._fp8, self._is_plain = fp8.in_fp8(self.world, by_block), False

    @property
    def _is_quantized(self) -> bool:
        return self._fp8 is not None and self._fp8.by_block

    def _own_parameters(self, linear: Any, layout: Layout, of_bias: Layout | None = None) -> None:
        self._own("weight", linear.weight, layout)
        self._own("bias", linear.bias, of_bias)
        if self._is_quantized:
            scales = quantized.scale_layout(layout, self.world.size)
            self._own("weight_scale_inv", linear.weight_scale_inv, scales)

    def _scale(self) -> Tensor | None:
        return meshes.local(cast(Tensor, self.weight_scale_inv)) if self._is_quantized else None

    def _start_alike(self, linear: nn.Linear) -> Self:
        require_same_weights(f"{type(self).__name__}.from_linear", linear.named_parameters(), self.world)
        share_generators(self.world)
        self._mesh = meshes.find_mesh(self.world)
        return self

    def _require_even(self, parts: Sequence[int], side: str) -> None:
        ranks = self.world.size
        if any(part % ranks for part in parts):
            raise ValueError(
                f"{type(self).__name__}: {' + '.join(map(str, parts))} {side} features do not divide among "
                f"{ranks} ranks; pad them to a multiple of {ranks}"
            )

    def _new_whole(self) -> nn.Module:
        if self._is_quantized:
            quantized.refuse_initial_values(self._name)
        like = meshes.local(self.weight)
        with like.device:
            if self._is_transposed:
                return self._whole_type(self.out_features, self.in_features).to(like.dtype)
            return nn.Linear(self.in_features, self.out_features, self.bias is not None, dtype=like.dtype)

    def _local_operands(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = meshes.local(self.weight), self.bias
        return weight.t() if self._is_transposed else weight, None if bias is None else meshes.local(bias)

    def forward(self, x: Tensor) -> Tensor:
        """The layer's output, with the shapes that the class describes. All ranks call it together."""
        if self._is_plain:
            return nn.functional.linear(x, self.weight, self.bias)
        if x.ndim == 1 and not self.sequence_parallel:
            return self._compute(x[None])[0]
        return self._compute(x)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ranks={self.world.size}, sequence_parallel={self.sequence_parallel}"


class ColumnParallelLinear(ParallelLinear):
    """A `Linear` of which each rank computes 1/W of the output features.

    `weight` is (out_features/W, in_features) and `bias` (out_features/W,). It takes (..., S, in_features),
    the same on all ranks, or with `sequence_parallel` this rank's (..., S/W, in_features). It gives
    (..., S, out_features/W), or with `gather_output` (..., S, out_features), which W then need not divide.

    `parts` are the widths of outputs that are packed side by side, such as Q, K and V; each rank gets 1/W
    of each. The initial values are this rank's share of a `torch.nn.Linear` that all ranks draw alike.
    `config` is given to the forward pass's GEMM.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        world: World,
        *,
        bias: bool = True,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        parts: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        config: Config | None = None,
    ) -> None:
        linear = _new_linear(in_features, out_features, bias, dtype, world)
        self._shard(linear, world, gather_output, sequence_parallel, parts, config)
        self._mesh = meshes.find_mesh(world)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        world: World,
        *,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        parts: Sequence[int] | None = None,
        config: Config | None = None,
    ) -> Self:
        """A copy of this rank's share of `linear`, which all ranks must hold alike, on `world.device`."""
        return cls._of(linear, world, gather_output, sequence_parallel, parts, config)._start_alike(linear)

    def _shard(
        self,
        linear: Any,
        world: World,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        parts: Sequence[int] | None = None,
        config: Config | None = None,
        *,
        mesh: DeviceMesh | None = None,
        may_be_uneven: bool = False,
        stays_whole: bool = False,
    ) -> None:
        self._adopt_linear(linear, world, sequence_parallel, config, stays_whole)
        self.gather_output, self.parts = gather_output, tuple(parts or [self.out_features])
        if sum(self.parts) != self.out_features or min(self.parts) < 1:
            raise ValueError(f"parts must be positive and add up to {self.out_features}; got {self.parts}")
        if gather_output and len(self.parts) > 1:
            raise ValueError(f"a gathered output needs no parts; leave out parts={self.parts}")
        if not (gather_output or may_be_uneven or stays_whole):
            self._require_even(self.parts, "output")
        self._ranges = Layout(-1, self.parts).ranges(world.rank, world.size)
        # False where the module around it sums the input's gradient, for several layers at once.
        self._sums_input_gradient = True
        # True where the features that this rank gives are not those that it computes.
        self._exchanges = mesh is not None and len(self.parts) > 1 and world.size > 1
        self._stored = (self.out_features,) if self._exchanges else self.parts
        if self._is_quantized:  # whichever way it is stored
            quantized.scale_layout(Layout(0, self.parts), world.size)
        if not stays_whole:
            self._own_parameters(
                linear, Layout(int(self._is_transposed), self._stored), Layout(0, self._stored)
            )

    def _share_heads(self, heads: int) -> None:
        """With fewer heads than ranks, several ranks give the same head. Each still stores 1/W."""
        width = self.out_features // heads
        self._ranges, self._exchanges = [(self.world.rank * heads // self.world.size * width, width)], True

    def _operands(self) -> tuple[Tensor, Tensor | None]:
        if self._is_direct:
            return self.weight, self.bias
        weight, bias = self._local_operands()
        if not self._stays_whole or self.gather_output:
            return weight, bias
        own = select(summed(weight, self.world), 0, self._ranges)
        return own, None if bias is None else select(summed(bias, self.world), 0, self._ranges)

    def _compute(self, x: Tensor) -> Tensor:
        world, config, (weight, bias) = self.world, self.config, self._operands()
        if self.gather_output and self._stays_whole:
            return nn.functional.linear(self._tokens.gather(x) if self.sequence_parallel else x, weight, bias)
        if not self._sums_input_gradient:
            made = [y for layer, y in getattr(x, "_products", ()) if layer is self]  # while `x` was gathered
            own = made[0] if made else self._linear(x, weight, bias)
        elif self._fp8 and self._is_even:
            own = fp8.linear(fp8.ALL_GATHER if self.sequence_parallel else fp8.REPLICATED, x, self)
            own = self._tokens.trim(own) if self.sequence_parallel else own
        elif self.sequence_parallel and self._is_even:
            own = ops.all_gather_matmul(x, weight.T, world, dim=SEQUENCE, bias=bias, config=config)
            own = self._tokens.trim(own)
        elif self.sequence_parallel:
            own = self._linear(self._tokens.gather_for_shards(x), weight, bias)
        elif self.gather_output and self._is_even and len(self._stored) == 1:
            return ops.matmul_all_gather(x, weight.T, world, bias=bias, config=config)
        elif x.requires_grad and torch.is_grad_enabled() and self._is_even and not self._needs_our_gemm:
            own = column_linear(autocast(x), autocast(weight), autocast(bias), world._name)
        else:
            own = self._linear(shared(x, world._name), weight, bias)
        if self.gather_output:
            return Layout(-1, self._stored).join(own, world)
        if self._exchanges:
            return select(all_gather_for_shards(own, -1, world._name), -1, self._ranges).contiguous()
        return own

    @property
    def _is_even(self) -> bool:
        return self.out_features % self.world.size == 0

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._fp8:
            return fp8.linear(fp8.LOCAL, x, self)
        if not self._needs_our_gemm:
            return nn.functional.linear(x, weight, bias)
        operands = autocast(x), autocast(weight), autocast(bias)
        result: Tensor = local_linear(*operands, self.world._name, config_as_list(self.config))
        return result


class RowParallelLinear(ParallelLinear):
    """A `Linear` of which each rank takes 1/W of the input features, as a column-parallel layer gives them.

    `weight` is (out_features, in_features/W); `bias` is (out_features,) on every rank, and added once. It
    takes (..., S, in_features/W). It gives (..., S, out_features), the same on all ranks, or with
    `sequence_parallel` this rank's (..., S/W, out_features).

    The initial values are this rank's share of a `torch.nn.Linear` that all ranks draw alike.
    `config` is given to the forward pass's GEMM.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        world: World,
        *,
        bias: bool = True,
        sequence_parallel: bool = False,
        dtype: torch.dtype | None = None,
        config: Config | None = None,
    ) -> None:
        self._shard(
            _new_linear(in_features, out_features, bias, dtype, world), world, sequence_parallel, config
        )
        self._mesh = meshes.find_mesh(world)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, world: World, *, sequence_parallel: bool = False, config: Config | None = None
    ) -> Self:
        """A copy of this rank's share of `linear`, which all ranks must hold alike, on `world.device`."""
        return cls._of(linear, world, sequence_parallel, config)._start_alike(linear)

    def _shard(
        self,
        linear: Any,
        world: World,
        sequence_parallel: bool = False,
        config: Config | None = None,
        *,
        splits_input: bool = False,
        stays_whole: bool = False,
    ) -> None:
        self._adopt_linear(linear, world, sequence_parallel, config, stays_whole)
        self._require_even([self.in_features], "input")
        layout = Layout(int(not self._is_transposed), (self.in_features,))
        self._ranges, self._splits_input = layout.ranges(world.rank, world.size), splits_input
        if not stays_whole:
            self._own_parameters(linear, layout)

    def _compute(self, x: Tensor) -> Tensor:
        world = self.world
        if world.size > 1 and x.shape[-1:] == (self.in_features,):
            if not self._splits_input:
                raise ValueError(self._whole_input_message())
            x = own_slice(x, -1, world._name)
        if self.sequence_parallel:
            x = self._tokens.pad(x)
        if self._fp8:
            return fp8.linear(fp8.REDUCE_SCATTER if self.sequence_parallel else fp8.ALL_REDUCE, x, self)
        weight, bias = (self.weight, self.bias) if self._is_direct else self._operands()
        if self.sequence_parallel:
            return ops.matmul_reduce_scatter(
                x, weight.t(), world, dim=SEQUENCE, bias=bias, config=self.config
            )
        return ops.matmul_all_reduce(x, weight.t(), world, bias=bias, config=self.config)

    def _operands(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._local_operands()
        return select(summed(weight, self.world), 1, self._ranges) if self._stays_whole else weight, bias

    def _whole_input_message(self) -> str:
        return (
            f"a row-parallel layer takes this rank's {self.in_features // self.world.size} features, and got "
            f"all {self.in_features}; make the layer before it column-parallel, or give this one the style "
            "'rowwise_split_input'"
        )
