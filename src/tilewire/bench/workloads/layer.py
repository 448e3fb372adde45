"""A Llama layer under sequence parallelism, forward and backward."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilewire import ops
from tilewire.bench.baselines import Exchange
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.options import Options
from tilewire.bench.workload import Contenders, Figures, PickFastest, Timings, Workload, round_up, total
from tilewire.nn import parallelize
from tilewire.nn.layers.mesh import local
from tilewire.ops.matmul.common import vendor_can_run, weight_grad
from tilewire.ops.matmul.local import local_matmul
from tilewire.runtime import Contender, Stopwatch, World

_PLAN = dict.fromkeys(["q", "k", "v", "gate", "up"], "colwise") | dict.fromkeys(["o", "down"], "rowwise")
_ROUNDINGS = 16  # in a gradient, and in the whole layer's that it is compared with
_EXCHANGES = 4  # of each kind in an unfused step

_Linear = Callable[[int, int], nn.Module]
_Collective = Callable[[Tensor], Tensor]
_Matmul = Callable[[Tensor, Tensor], Tensor]


class _Attention(nn.Module):
    def __init__(self, linear: _Linear, hidden: int, heads: int, kv_heads: int, head_dim: int) -> None:
        super().__init__()
        self.q, self.k, self.v = (linear(hidden, count * head_dim) for count in (heads, kv_heads, kv_heads))
        self.o, self.head_dim = linear(heads * head_dim, hidden), head_dim

    def forward(self, x: Tensor) -> Any:
        q, k, v = (f(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if q.dtype == torch.float32:  # the only fused kernel for it takes no grouped keys
            k, v = (y.repeat_interleave(q.shape[1] // y.shape[1], 1) for y in (k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


class _Mlp(nn.Module):
    def __init__(self, linear: _Linear, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = linear(hidden, inner), linear(hidden, inner), linear(inner, hidden)

    def forward(self, x: Tensor) -> Any:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class _Layer(nn.Module):
    """With one of so many `shares` of the heads and of the MLP. It has no rotary embedding."""

    def __init__(self, options: Options, shares: int, linear: _Linear) -> None:
        super().__init__()
        heads, kv_heads, inner = (n // shares for n in (options.heads, options.kv_heads, options.k))
        self.first_norm, self.second_norm = nn.RMSNorm(options.n, 1e-6), nn.RMSNorm(options.n, 1e-6)
        self.attention = _Attention(linear, options.n, heads, kv_heads, options.head_dim)
        self.mlp = _Mlp(linear, options.n, inner)

    def forward(self, x: Tensor) -> Any:
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


class _OurLinear(nn.Linear):
    """It uses our GEMM, except that `for_weight` makes the weight's gradient."""

    def __init__(self, world: World, for_weight: _Matmul, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.world, self.for_weight = world, for_weight

    def forward(self, input: Tensor) -> Any:
        return _OurProduct.apply(input, self.weight, self.world, self.for_weight)


class _OurProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, world: World, for_weight: _Matmul) -> Tensor:
        ctx.world, ctx.for_weight = world, for_weight
        ctx.save_for_backward(x, weight)
        return local_matmul(x, weight.T, world)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight = ctx.saved_tensors
        return local_matmul(grad, weight, ctx.world), weight_grad(x, grad, ctx.for_weight).T, None, None


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: _Collective, back: _Collective) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


class _CheckOfRows(Check):
    """Gradients have no set variance, so each row's error is measured against that row's length."""

    def count_wrong(self) -> int:
        error, length = (x.norm(dim=-1, dtype=torch.float32) for x in (self.got - self.wanted, self.wanted))
        return int((~(error <= self.tolerance * length)).sum()) * self.got.shape[-1]


def _step(layer: nn.Module, x: Tensor, grad: Tensor) -> list[Tensor]:
    """The output, and the gradients of the input and of each parameter."""
    y = layer(x := x.detach().requires_grad_())
    return [y.detach(), *map(local, torch.autograd.grad(y, [x, *layer.parameters()], grad))]


class TransformerLayer(Workload):
    """By default each rank has the share of one of 8 ranks of Llama-70B."""

    spans_nodes, checked_baselines = True, ("vendor_unfused", "our_unfused")

    def defaults(self, options: Options) -> Figures:
        ranks, on_cpu = options.num_ranks, options.mode == "cpu"
        m, n, k, heads, head_dim = (8 * ranks, 32, 16, 2, 8) if on_cpu else (4096, 8192, 3584, 8, 128)
        shape = {"m": round_up(m, ranks), "n": n, "k": k * ranks, "heads": heads * ranks, "kv_heads": ranks}
        return shape | {"head_dim": head_dim, "datatype": "bf16"}

    def allocate(self) -> None:
        self.options = options = replace(self.options, k=round_up(self.options.k, self.world.size))
        if self.share("heads") % self.share("kv_heads"):
            raise ValueError(f"--kv_heads {options.kv_heads} must divide --heads {options.heads}")
        self.x, self.grad = (self.tensor(1, self.share("m"), options.n) for _ in range(2))
        self.message = self.tensor(1, options.m, options.n)
        self.shards = {
            name: self.tensor(*x.shape) for name, x in self.blank(self.world.size).named_parameters()
        }
        self.results = [torch.empty_like(x) for x in (self.x, self.x, *self.shards.values())]

    def blank(self, shares: int, linear: _Linear | None = None) -> _Layer:
        with torch.device("meta"):
            return _Layer(self.options, shares, linear or partial(nn.Linear, bias=False)).to(self.dtype)

    @cached_property
    def sharded(self) -> _Layer:
        if not vendor_can_run(self.world._launcher):
            raise ValueError(f"{self.options.workload} uses cuBLAS, which needs a larger --sms_per_rank")
        layer = parallelize(self.blank(1), self.world, _PLAN, sequence_parallel=True)
        return layer.to_empty(device=self.world.device)

    def whole(self, inputs: Inputs) -> tuple[_Layer, Tensor, Tensor]:
        """The unsharded layer, its input, and its output's gradient."""
        layer = self.blank(1)
        weights = {
            name: inputs.normal(name, 0, like, like.shape[1] ** -0.5 if like.ndim > 1 else 1)
            for name, like in layer.named_parameters()
        }
        layer.load_state_dict(weights, assign=True)
        return layer, inputs.normal("x", 0, self.message), inputs.normal("grad", 0, self.message)

    def own(self, whole: Tensor, like: Tensor) -> Tensor:
        """This rank's slice, along the dimension in which `like` is shorter."""
        dims = [dim for dim, length in enumerate(like.shape) if length != whole.shape[dim]]
        return whole.chunk(self.world.size, dims[0])[self.world.rank] if dims else whole

    def fill(self, inputs: Inputs) -> None:
        layer, x, grad = self.whole(inputs)
        self.sharded.load_state_dict(weights := layer.state_dict())
        for own, whole in zip(
            (self.x, self.grad, *self.shards.values()), (x, grad, *weights.values()), strict=True
        ):
            own.copy_(self.own(whole, own))

    def checks(self, inputs: Inputs) -> list[Check]:
        names = ["output", *(f"grad of {name}" for name in ("the input", *self.shards))]
        return [
            _CheckOfRows(name, got, self.own(whole, got).clone(), tolerance(got, _ROUNDINGS))
            for name, got, whole in zip(names, self.results, _step(*self.whole(inputs)), strict=True)
        ]

    def contender(self, layer: nn.Module) -> Contender:
        def run(_: Stopwatch) -> None:
            for kept, result in zip(self.results, _step(layer, self.x, self.grad), strict=True):
                kept.data = result  # a copy would be timed

        return run

    def subjects(self) -> Contenders:
        return {"fused": self.contender(self.sharded)}

    def used(self, subject: str) -> Figures:
        return {}

    def unfused(self, linear: _Linear | None, gather: _Collective, scatter: _Collective) -> Contender:
        """Each block gathers once and scatters once, and keeps the gathered tokens for its backward pass."""
        layer = self.blank(self.world.size, linear)
        layer.load_state_dict(self.shards, assign=True)
        for block in layer.attention, layer.mlp:
            block.register_forward_pre_hook(lambda _, args: _Exchanged.apply(*args, gather, scatter))
            block.register_forward_hook(lambda _, args, y: _Exchanged.apply(y, scatter, gather))
        for norm in layer.first_norm, layer.second_norm:
            norm.weight.register_hook(partial(ops.all_reduce, world=self.world))
        return self.contender(layer)

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        world, own, whole = self.world, self.x.clone(), self.message
        exchanges = Exchange("all_gather", own, whole, dim=1), Exchange("reduce_scatter", whole, own, dim=1)
        names, transfers = zip(*(one.fastest(world, pick_fastest) for one in exchanges), strict=True)
        gather = partial(ops.all_gather, world=world, dim=1, algorithm=names[0])
        scatter = partial(ops.reduce_scatter, world=world, dim=1, algorithm=names[1])
        self.comm_algorithm = ", ".join(names)
        for_weights: dict[str, _Matmul] = {"vendor": torch.matmul, "ours": partial(local_matmul, world=world)}
        ours = {
            name: self.unfused(partial(_OurLinear, world, for_weight), gather, scatter)
            for name, for_weight in for_weights.items()
        }
        return {
            "vendor_unfused": self.unfused(None, gather, scatter),
            "our_unfused": ours[pick_fastest(ours)],
            "comm_alone": lambda watch: [transfer(watch) for transfer in transfers * _EXCHANGES],
        }

    def figures(self, subject: str, timings: Timings) -> Figures:
        options, ms = self.options, timings[subject].ms
        queries, keys = options.heads * options.head_dim, options.kv_heads * options.head_dim
        weights = options.n * (2 * queries + 2 * keys + 3 * options.k)
        flops = options.m * (6 * weights + 7 * options.m * queries)
        figures = total(timings[subject]) | {"tflops": flops / ms / 1e9}
        if "comm_alone" not in timings:
            return figures
        vendors, comm = timings["vendor_unfused"].ms, timings["comm_alone"].ms
        unfused = min(vendors, timings["our_unfused"].ms)
        return figures | {
            "comm_alone_ms": comm,
            "comm_alone_algorithm": self.comm_algorithm,
            "unfused_ms": unfused,
            "speedup": unfused / ms,
            "comm_hidden": (unfused - ms) / comm,
            "vendor_unfused_ms": vendors,
            "vendor_speedup": vendors / ms,
        }
