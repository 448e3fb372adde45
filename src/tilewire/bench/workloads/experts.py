"""Expert parallelism, with `-m` tokens on each rank, a hidden size of `-n`, and experts `-k` wide."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch.nn.functional import normalize, pad, silu

from tilewire import ops
from tilewire.bench.baselines import unfused_figures
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.options import Options
from tilewire.bench.vendor_experts import Padded, Sorted
from tilewire.bench.workload import (
    Contenders,
    Figures,
    PickFastest,
    Timings,
    Workload,
    gb_per_second,
    round_up,
    total,
)
from tilewire.ops.experts import combine, dispatch, grouped_gemm, route, tokens
from tilewire.ops.experts.weights import Experts, Projection
from tilewire.ops.matmul.common import vendor_can_run
from tilewire.ops.op import Op, Problem
from tilewire.ops.tuning.buckets import bucket
from tilewire.ops.tuning.cost_model import usable
from tilewire.runtime import Contender


class Routed(Workload):
    """The routing is the same in every run."""

    algorithms: ClassVar[tuple[str, ...]]

    def defaults(self, options: Options) -> Figures:
        ranks, on_cpu = options.num_ranks, options.mode == "cpu"
        sizes = (8, 64, 32, 2, 2 * ranks) if on_cpu else (128, 7168, 2048, 8, round_up(64, ranks))
        named = dict(zip(("m", "n", "k", "top_k", "experts"), sizes, strict=True))
        return named | {
            "datatype": "bf16",
            "algorithm": "auto",
            "skew": 0.0,
            "max_tokens": (options.m or sizes[0]) if options.graph else None,
        }

    def allocate(self) -> None:
        options = self.options
        self.asked_algorithms(self.algorithms)
        if options.top_k > options.experts:
            raise ValueError(f"--top_k {options.top_k} is more than the {options.experts} experts")
        self.own_experts, self.max_tokens = self.share("experts"), options.max_tokens
        self.x, self.y = self.tensor(options.m, options.n), self.tensor(options.m, options.n)
        self.weights = torch.empty(options.m, options.top_k, device=self.world.device)
        self.message = torch.empty(options.m, options.top_k, options.n, dtype=self.dtype, device="meta")

    @cached_property
    def every_ranks_ids(self) -> tuple[torch.Tensor, ...]:
        """The i-th most popular expert is chosen in proportion to i ** -skew."""
        options, generator = self.options, torch.Generator().manual_seed(0)
        popularity = (torch.randperm(options.experts, generator=generator) + 1.0) ** -options.skew
        chances = popularity.expand(self.world.size * options.m, -1)
        return torch.multinomial(chances, options.top_k, generator=generator).chunk(self.world.size)

    @cached_property
    def ids(self) -> torch.Tensor:
        return self.every_ranks_ids[self.world.rank].to(self.world.device)

    @cached_property
    def vendor(self) -> Padded | Sorted:
        return (Padded if self.options.graph else Sorted)(self.world, self.own_experts)

    def dispatch(self, **how: Any) -> tuple[torch.Tensor, ops.Route]:
        how = {"experts": self.options.experts, "max_tokens": self.max_tokens} | how
        return ops.dispatch(self.x, self.ids, self.world, **how)

    def dispatch_at_once(self, rows: int) -> tuple[torch.Tensor, ops.Route]:
        """The kernels alone: no host waits for the number of `rows`, and there are no spare ones to zero."""
        options = self.options
        routed = tokens.find_route(self.ids, self.world, options.experts, options.m, 1, False, None)._replace(
            rows=rows
        )
        return tokens.send(self.x, routed, self.world, 0, None, "auto", None), routed

    def fill(self, inputs: Inputs) -> None:
        self.x.copy_(inputs.normal("x", self.world.rank, self.x))
        # Of length 1 for each token, as tolerances are for results of unit variance; and exact in the
        # tokens' type, to which torch's baseline rounds them.
        weights = normalize(inputs.normal("weights", self.world.rank, self.weights), dim=1)
        self.weights.copy_(weights.to(self.dtype))

    @abstractmethod
    def call(self, **how: Any) -> object: ...

    def usable(self) -> Sequence[str]:
        return self.algorithms

    def subjects(self) -> Contenders:
        config = self.config()

        def subject(algorithm: str) -> Contender:
            return lambda _: self.call(algorithm=algorithm, config=config)

        return {name: subject(name) for name in self.asked_algorithms(self.algorithms, self.usable)}

    def used(self, subject: str) -> Figures:
        return {"algorithm": self.world._launcher.last_choice.algorithm, "requested_algorithm": subject}


class Exchange(Routed):
    """Its first baseline is a plain copy of the rows that this rank's experts have."""

    algorithms = ("low_latency", "one_shot")
    op: ClassVar[Op]

    def usable(self) -> Sequence[str]:
        slots = (self.max_tokens or bucket(self.options.m), *self.message.shape[1:])
        return [*usable(Problem(self.op, self.dtype, (slots,), (), ()), ops.Config(), self.world._launcher)]

    @cached_property
    def dispatched(self) -> tuple[torch.Tensor, ops.Route]:
        return self.dispatch()

    def fill(self, inputs: Inputs) -> None:
        super().fill(inputs)
        self.dispatch(out=self.dispatched[0])

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        rows, routed = self.dispatched
        used = rows[: int(routed.offsets[-1])]
        copy = torch.empty_like(used)
        return {"copy": lambda _: copy.copy_(used)}

    def figures(self, subject: str, timings: Timings) -> Figures:
        timing, nbytes = timings[subject], self.message.nbytes
        figures = total(timing) | {"size": nbytes, "algbw_gb_s": gb_per_second(nbytes, timing)}
        return figures | {
            f"{name}_ms": timings[name].ms
            for name in ("copy", "kernels", "vendor_unfused")
            if name in timings
        }


class Dispatch(Exchange):
    op = dispatch.OP

    def checks(self, inputs: Inputs) -> list[Check]:
        options, world, rows = self.options, self.world, self.dispatched[0]
        _, places, *_ = route.reference(self.every_ranks_ids, world.rank, options.experts, options.m, 1)
        xs = [inputs.normal("x", rank, self.x) for rank in range(world.size)]
        return [Check("rows", rows, dispatch.reference(xs, places.to(world.device), len(rows)))]

    def call(self, **how: Any) -> object:
        return self.dispatch(out=self.dispatched[0], **how)

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        rows = int(self.dispatched[1].offsets[-1])
        return super().baselines(pick_fastest) | {
            "kernels": lambda _: self.dispatch_at_once(rows),
            "vendor_unfused": lambda _: self.vendor.dispatch(self.x, self.ids),
        }


class Combine(Exchange):
    op, checked_baselines = combine.OP, ("vendor_unfused",)

    def checks(self, inputs: Inputs) -> list[Check]:
        wanted = self.x.float() * self.weights.sum(1, keepdim=True)
        return [Check("result", self.y, wanted, tolerance(self.y))]

    def call(self, **how: Any) -> object:
        rows, routed = self.dispatched
        return ops.combine(rows, self.weights, routed, self.world, out=self.y, **how)

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        """Both dispatches put the rows in the same order, and fill the same room in a graph."""
        count, rows = len(self.vendor.dispatch(self.x, self.ids)[0]), self.dispatched[0]
        return super().baselines(pick_fastest) | {
            "vendor_unfused": lambda _: self.vendor.combine(rows[:count], self.weights, self.y)
        }


class Moe(Routed):
    algorithms = ("overlapped", "sequential", "unfused")
    checked_baselines = ("vendor_unfused",)

    def allocate(self) -> None:
        super().allocate()
        hidden, width = self.options.n, self.options.k
        self.gate_up = self.tensor(self.own_experts, 2 * width, hidden)
        self.down = self.tensor(self.own_experts, hidden, width)

    def experts_of(self, inputs: Inputs, rank: int) -> list[torch.Tensor]:
        weights = {"gate_up": self.gate_up, "down": self.down}
        return [inputs.normal(name, rank, like, like.shape[2] ** -0.5) for name, like in weights.items()]

    def fill(self, inputs: Inputs) -> None:
        super().fill(inputs)
        for weight, values in zip(
            (self.gate_up, self.down), self.experts_of(inputs, self.world.rank), strict=True
        ):
            weight.copy_(values)

    def checks(self, inputs: Inputs) -> list[Check]:
        wanted = torch.zeros_like(self.y, dtype=torch.float32)
        for rank in range(self.world.size):
            for index, (gate_up, down) in enumerate(zip(*self.experts_of(inputs, rank), strict=True)):
                routed, slots = (self.ids == rank * self.own_experts + index).nonzero(as_tuple=True)
                gate, up = (self.x[routed].float() @ gate_up.float().T).chunk(2, -1)
                wanted[routed] += self.weights[routed, slots, None] * ((silu(gate) * up) @ down.float().T)
        return [Check("result", self.y, wanted, tolerance(self.y, self.options.top_k))]

    def call(self, **how: Any) -> object:
        operands = (self.x, self.ids, self.weights, self.gate_up, self.down, self.world)
        return ops.moe(*operands, max_tokens=self.max_tokens, out=self.y, **how)

    def used(self, subject: str) -> Figures:
        """That of the layer's second half. Only "unfused" ends in a plain combine."""
        is_unfused = self.world._launcher.last_choice.problem.op is combine.OP
        return super().used(subject) | ({"algorithm": "unfused"} if is_unfused else {})

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        options, world = self.options, self.world
        block_m = grouped_gemm.tile_rows(options.m * options.top_k / self.own_experts)
        (rows, routed), (in_tiles, tiled) = (self.dispatch(align=n, max_tokens=None) for n in (1, block_m))

        def experts(
            multiply: Callable[..., torch.Tensor], rows: torch.Tensor, offsets: torch.Tensor
        ) -> torch.Tensor:
            aligned = Experts(Projection(self.gate_up), Projection(self.down), "silu").with_aligned_rows()
            gate_up, down = aligned.gate_up.weight, aligned.down.weight
            if down.shape[1] != options.n:
                rows = pad(rows, (0, down.shape[1] - options.n))
            hidden = multiply(rows, gate_up, offsets=offsets, activation="silu")
            return multiply(hidden, down, offsets=offsets, activation=None)[:, : options.n]

        by_torch = partial(experts, partial(grouped_gemm.by_torch, bias=None))
        by_ours = partial(experts, partial(grouped_gemm.alone, world=world, block_m=block_m))

        def communicate(_: object) -> torch.Tensor:
            sent, its_route = self.dispatch_at_once(len(rows))
            return ops.combine(sent, self.weights, its_route, world, out=self.y)

        def all_by_torch(_: object) -> torch.Tensor:
            return self.vendor.combine(
                by_torch(*self.vendor.dispatch(self.x, self.ids)), self.weights, self.y
            )

        contenders: Contenders = {
            "our_gemm": lambda _: by_ours(in_tiles, tiled.offsets),
            "comm_alone": communicate,
        }
        contenders["our_unfused"] = lambda _: self.call(algorithm="sequential")
        if vendor_can_run(world._launcher) and (self.dtype is torch.bfloat16 or not options.graph):
            contenders["vendor_gemm"] = lambda _: by_torch(rows, routed.offsets)
            contenders |= {
                "own_unfused": lambda _: self.call(algorithm="unfused"),
                "vendor_unfused": all_by_torch,
            }
        return contenders

    def figures(self, subject: str, timings: Timings) -> Figures:
        options, ms = self.options, timings[subject].ms
        tflops = 6 * self.world.size * options.m * options.top_k * options.n * options.k / ms / 1e9
        return total(timings[subject]) | {"tflops": tflops} | unfused_figures(ms, timings, "auto")
