"""Expert parallelism, with `-m` tokens on each rank, a hidden size of `-n`, and experts `-k` wide."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.nn.functional import normalize, pad, silu

from tilewire import ops
from tilewire.bench.baselines import unfused_figures
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.options import Options
from tilewire.bench.workload import Contenders, Figures, PickFastest, Timings, Workload, gb_per_second, total
from tilewire.ops.experts import exchange, grouped_gemm, route
from tilewire.ops.experts.weights import Experts
from tilewire.ops.matmul.common import vendor_can_run
from tilewire.runtime import Contender


class Routed(Workload):
    """The routing is the same in every run."""

    algorithms: ClassVar[tuple[str, ...]] = ("one_shot",)

    def defaults(self, options: Options) -> Figures:
        sizes = (8, 64, 32, 2, 2 * options.num_ranks) if options.mode == "cpu" else (128, 7168, 2048, 8, 64)
        named = dict(zip(("m", "n", "k", "top_k", "experts"), sizes, strict=True))
        return named | {
            "datatype": "bf16",
            "algorithm": "auto",
            "skew": 0.0,
            "max_tokens": (options.m or sizes[0]) if options.graph else None,
        }

    def allocate(self) -> None:
        options, known = self.options, ("auto", *self.algorithms, "all")
        if unknown := [name for name in options.algorithm.split(",") if name not in known]:
            raise ValueError(f"{options.workload} has no algorithm {unknown[0]!r}; use {', '.join(known)}")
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

    def dispatch(self, **how: Any) -> tuple[torch.Tensor, ops.Route]:
        options = self.options
        return ops.dispatch(
            self.x, self.ids, self.world, experts=options.experts, max_tokens=self.max_tokens, **how
        )

    def fill(self, inputs: Inputs) -> None:
        self.x.copy_(inputs.normal("x", self.world.rank, self.x))
        # Of length 1 for each token, as tolerances are for results of unit variance.
        self.weights.copy_(normalize(inputs.normal("weights", self.world.rank, self.weights), dim=1))

    @abstractmethod
    def call(self, **how: Any) -> object: ...

    def subjects(self) -> Contenders:
        asked = (self.algorithms if name == "all" else [name] for name in self.options.algorithm.split(","))
        config = self.config()

        def subject(algorithm: str) -> Contender:
            return lambda _: self.call(algorithm=algorithm, config=config)

        return {name: subject(name) for names in asked for name in names}

    def used(self, subject: str) -> Figures:
        return {
            "algorithm": self.algorithms[0] if subject == "auto" else subject,
            "requested_algorithm": subject,
        }


class Exchange(Routed):
    """Its baseline is a plain copy of the rows that this rank's experts have."""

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
        return figures | ({"copy_ms": timings["copy"].ms} if "copy" in timings else {})


class Dispatch(Exchange):
    def checks(self, inputs: Inputs) -> list[Check]:
        options, world, rows = self.options, self.world, self.dispatched[0]
        _, places, *_ = route.reference(self.every_ranks_ids, world.rank, options.experts, options.m, 1)
        tokens = [inputs.normal("x", rank, self.x) for rank in range(world.size)]
        return [Check("rows", rows, exchange.dispatch_reference(tokens, places.to(world.device), len(rows)))]

    def call(self, **how: Any) -> object:
        return self.dispatch(out=self.dispatched[0], **how)


class Combine(Exchange):
    def checks(self, inputs: Inputs) -> list[Check]:
        wanted = self.x.float() * self.weights.sum(1, keepdim=True)
        return [Check("result", self.y, wanted, tolerance(self.y))]

    def call(self, **how: Any) -> object:
        rows, routed = self.dispatched
        return ops.combine(rows, self.weights, routed, self.world, out=self.y, **how)


class Moe(Routed):
    algorithms = ("sequential", "unfused")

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
                tokens, slots = (self.ids == rank * self.own_experts + index).nonzero(as_tuple=True)
                gate, up = (self.x[tokens].float() @ gate_up.float().T).chunk(2, -1)
                wanted[tokens] += self.weights[tokens, slots, None] * ((silu(gate) * up) @ down.float().T)
        return [Check("result", self.y, wanted, tolerance(self.y, self.options.top_k))]

    def call(self, **how: Any) -> object:
        operands = (self.x, self.ids, self.weights, self.gate_up, self.down, self.world)
        return ops.moe(*operands, max_tokens=self.max_tokens, out=self.y, **how)

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        """`moe` overlaps nothing, so its algorithms are the unfused forms themselves."""
        options, world = self.options, self.world
        block_m = grouped_gemm.tile_rows(options.m * options.top_k / self.own_experts)
        (rows, routed), (in_tiles, tiled) = self.dispatch(align=8), self.dispatch(align=block_m)
        gate_up, down, *_ = Experts(self.gate_up, self.down, None, None, "silu").with_aligned_rows()
        rows, in_tiles = (pad(each, (0, down.shape[1] - options.n)) for each in (rows, in_tiles))

        def ours(_: object) -> torch.Tensor:
            hidden = grouped_gemm.by_our_gemm(
                in_tiles, gate_up, None, tiled.offsets, "silu", world, block_m, None
            )
            return grouped_gemm.by_our_gemm(hidden, down, None, tiled.offsets, None, world, block_m, None)

        def vendors(_: object) -> torch.Tensor:
            hidden = grouped_gemm.by_torch(rows, gate_up, None, routed.offsets, "silu")
            return grouped_gemm.by_torch(hidden, down, None, routed.offsets, None)

        def communicate(_: object) -> torch.Tensor:
            sent, its_route = self.dispatch()
            return ops.combine(sent, self.weights, its_route, world, out=self.y)

        contenders: Contenders = {"our_gemm": ours, "comm_alone": communicate}
        contenders["our_unfused"] = lambda _: self.call(algorithm="sequential")
        if vendor_can_run(world._launcher) and (self.dtype is torch.bfloat16 or not options.graph):
            contenders |= {"vendor_gemm": vendors, "own_unfused": lambda _: self.call(algorithm="unfused")}
        return contenders

    def figures(self, subject: str, timings: Timings) -> Figures:
        options, ms = self.options, timings[subject].ms
        tflops = 6 * self.world.size * options.m * options.top_k * options.n * options.k / ms / 1e9
        return total(timings[subject]) | {"tflops": tflops} | unfused_figures(ms, timings, "one_shot")
