"""Linear layers whose weight is divided among the ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from tilewire import ops
from tilewire.nn._operators import column_linear, local_linear
from tilewire.nn._replicas import require_same_weights, share_generators
from tilewire.ops import Config
from tilewire.ops.config import config_as_list, require_config
from tilewire.ops.core import autocast, shared
from tilewire.ops.matmul.common import vendor_can_run
from tilewire.runtime import World, require_world

SEQUENCE = -2  # the dimension of an activation that sequence parallelism splits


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


class _ParallelLinear(nn.Module, ABC):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def _adopt(self, linear: nn.Linear, world: World, sequence_parallel: bool, config: Config | None) -> None:
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear; got {type(linear)}")
        require_world(world)
        require_config(type(self).__name__, config)
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.world, self.sequence_parallel, self.config = world, sequence_parallel, config
        self._needs_our_gemm = bool(config and config.batch_invariant) or not vendor_can_run(world._launcher)
        self._is_plain = world.size == 1 and config is None and not self._needs_our_gemm
        self.train(linear.training)

    @classmethod
    def _of(cls, linear: nn.Linear, *how: Any) -> Self:
        """This rank's share of `linear`, which the caller compares between ranks."""
        layer = cls.__new__(cls)
        layer._shard(linear, *how)
        return layer

    def _start_alike(self, linear: nn.Linear) -> Self:
        require_same_weights(f"{type(self).__name__}.from_linear", linear.named_parameters(), self.world)
        share_generators(self.world)
        return self

    _shard: Callable[..., None]

    def _own(self, whole: Tensor | None, dim: int = 0, parts: Sequence[int] = ()) -> Any:
        """A new parameter with this rank's slice of each of the `parts` along `dim`; with none, all of it."""
        if whole is None:
            return None
        world, values = self.world, whole.detach()
        if any(part % world.size for part in parts):
            raise ValueError(
                f"{type(self).__name__}: {' + '.join(map(str, parts))} {('output', 'input')[dim]} features "
                f"do not divide among {world.size} ranks; pad them to a multiple of {world.size}"
            )
        pieces = values.split([*parts], dim) if parts else ()
        slices = [piece.chunk(world.size, dim)[world.rank] for piece in pieces]
        values = torch.cat(slices or [values], dim).contiguous()
        return nn.Parameter(values if values.is_meta else values.to(world.device), whole.requires_grad)

    @abstractmethod
    def _multiply(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _shards(self) -> list[nn.Parameter]:
        """The parameters that differ between ranks."""

    @abstractmethod
    def _whole_parameters(self) -> dict[str, Tensor]:
        """The sharded parameters by name, gathered from all ranks."""

    def forward(self, x: Tensor) -> Tensor:
        """The layer's output, with the shapes that the class describes. All ranks call it together."""
        if self._is_plain:
            return nn.functional.linear(x, self.weight, self.bias)
        if x.ndim == 1 and not self.sequence_parallel:
            return self._multiply(x[None])[0]
        return self._multiply(x)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, ranks={self.world.size}, "
            f"sequence_parallel={self.sequence_parallel}"
        )


class ColumnParallelLinear(_ParallelLinear):
    """A `Linear` of which each rank computes 1/W of the output features.

    `weight` is (out_features/W, in_features) and `bias` (out_features/W,). It takes (..., S, in_features),
    the same on all ranks, or with `sequence_parallel` this rank's (..., S/W, in_features). It gives
    (..., S, out_features/W), or with `gather_output` (..., S, out_features).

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
        linear: nn.Linear,
        world: World,
        gather_output: bool,
        sequence_parallel: bool,
        parts: Sequence[int] | None,
        config: Config | None,
    ) -> None:
        self._adopt(linear, world, sequence_parallel, config)
        self.gather_output, self.parts = gather_output, tuple(parts or [self.out_features])
        if sum(self.parts) != self.out_features or min(self.parts) < 1:
            raise ValueError(f"parts must be positive and add up to {self.out_features}; got {self.parts}")
        if gather_output and len(self.parts) > 1:
            raise ValueError(f"a gathered output needs no parts; leave out parts={self.parts}")
        self.weight = self._own(linear.weight, 0, self.parts)
        self.bias = self._own(linear.bias, 0, self.parts)
        # Set where the enclosing module gathers the input, and sums its gradient, for several layers at once.
        self._input_is_gathered = False

    def _multiply(self, x: Tensor) -> Tensor:
        world, weight, bias, config = self.world, self.weight, self.bias, self.config
        if self._input_is_gathered:
            own = self._linear(x)
        elif self.sequence_parallel:
            own = ops.all_gather_matmul(x, weight.T, world, dim=SEQUENCE, bias=bias, config=config)
        elif self.gather_output:
            return ops.matmul_all_gather(x, weight.T, world, bias=bias, config=config)
        elif x.requires_grad and torch.is_grad_enabled() and not self._needs_our_gemm:
            own = column_linear(autocast(x), autocast(weight), autocast(bias), world._name)
        else:
            own = self._linear(shared(x, world._name))
        return ops.all_gather(own, world, dim=-1) if self.gather_output else own

    def _linear(self, x: Tensor) -> Tensor:
        if not self._needs_our_gemm:
            return nn.functional.linear(x, self.weight, self.bias)
        operands = autocast(x), autocast(self.weight), autocast(self.bias)
        result: Tensor = local_linear(*operands, self.world._name, config_as_list(self.config))
        return result

    def _shards(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def _whole_parameters(self) -> dict[str, Tensor]:
        widths = [part // self.world.size for part in self.parts]
        return {
            name: torch.cat([ops.all_gather(part, self.world) for part in shard.detach().split(widths)])
            for name, shard in self.named_parameters()
        }


class RowParallelLinear(_ParallelLinear):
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

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, world: World, *, sequence_parallel: bool = False, config: Config | None = None
    ) -> Self:
        """A copy of this rank's share of `linear`, which all ranks must hold alike, on `world.device`."""
        return cls._of(linear, world, sequence_parallel, config)._start_alike(linear)

    def _shard(self, linear: nn.Linear, world: World, sequence_parallel: bool, config: Config | None) -> None:
        self._adopt(linear, world, sequence_parallel, config)
        self.weight, self.bias = self._own(linear.weight, 1, [self.in_features]), self._own(linear.bias)

    def _multiply(self, x: Tensor) -> Tensor:
        world, weight, bias = self.world, self.weight.t(), self.bias
        if world.size > 1 and x.shape[-1:] == (self.in_features,):
            raise ValueError(
                f"a row-parallel layer takes this rank's {self.in_features // world.size} features, and "
                f"got all {self.in_features}; make the layer before it column-parallel"
            )
        if self.sequence_parallel:
            return ops.matmul_reduce_scatter(x, weight, world, dim=SEQUENCE, bias=bias, config=self.config)
        return ops.matmul_all_reduce(x, weight, world, bias=bias, config=self.config)

    def _shards(self) -> list[nn.Parameter]:
        return [self.weight]

    def _whole_parameters(self) -> dict[str, Tensor]:
        return {"weight": ops.all_gather(self.weight.detach(), self.world, dim=1)}


def require_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model)}")


def parallel_layers(model: nn.Module) -> list[_ParallelLinear]:
    require_model(model)
    return [layer for layer in model.modules() if isinstance(layer, _ParallelLinear)]


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """`model.state_dict()` with every sharded weight whole again, as the unsharded model would load it.

    Collective; every rank gets all of it.
    """
    wholes = {
        id(getattr(layer, name)): whole
        for layer in parallel_layers(model)
        for name, whole in layer._whole_parameters().items()
    }
    state = model.state_dict()
    # By identity, since wrappers such as that of activation checkpointing leave their names out of the keys.
    state.update(
        {key: wholes[id(own)] for key, own in model.state_dict(keep_vars=True).items() if id(own) in wholes}
    )
    return state
