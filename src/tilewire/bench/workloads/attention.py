"""Attention over one sequence of `-m` tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tilewire import ops
from tilewire.bench.baselines import Exchange
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.options import Options
from tilewire.bench.workload import (
    Contenders,
    Figures,
    PickFastest,
    Timings,
    Workload,
    round_up,
    total,
)
from tilewire.ops.attention import attention, layouts, local, sequence, ulysses
from tilewire.runtime import Contender, Stopwatch

# With even weights a result would be a mean of many values, so close to 0 that a lost block would not show.
_QUERY_DEVIATION, _GRAD_DEVIATION = 3.0, 0.25
_ROUNDINGS = 16  # in a gradient, and in torch's own that it is compared with


def _in_a_row(*contenders: Contender) -> Contender:
    return lambda watch: [contender(watch) for contender in contenders]


class Attention(Workload):
    """Its local baseline attends over the whole sequence with 1/W of the heads: an even share of the work."""

    spans_nodes, algorithms = True, sequence.ALGORITHMS

    def defaults(self, options: Options) -> Figures:
        ranks = options.num_ranks
        m, heads, head_dim = (16 * ranks, 2 * ranks, 16) if options.mode == "cpu" else (32768, 32, 128)
        shape = {"m": round_up(m, 2 * ranks), "heads": heads, "kv_heads": options.heads or heads}
        return shape | {"head_dim": head_dim, "layout": "contiguous", "datatype": "bf16", "algorithm": "auto"}

    def allocate(self) -> None:
        options, tokens, heads = self.options, self.share("m"), self.options.heads
        if heads % options.kv_heads:
            raise ValueError(f"--kv_heads {options.kv_heads} must divide --heads {heads}")
        layouts.require_whole_chunks(options.workload, tokens, options.layout)
        asked = self.asked_algorithms(
            self.algorithms, lambda: sequence.usable_algorithms(heads, self.world.size)
        )
        self.chosen = {name: sequence.choose_algorithm(name, heads, self.world.size) for name in asked}
        self.q, self.k, self.v, self.grad = (
            self.tensor(1, count, tokens, options.head_dim)
            for count in (heads, options.kv_heads, options.kv_heads, heads)
        )
        self.message = self.q
        self.results = [torch.empty_like(x) for x in (self.q, self.q, self.k, self.v)]

    def whole_sequence(self, inputs: Inputs) -> list[Tensor]:
        def whole(name: str, own: Tensor, deviation: float = 1.0) -> Tensor:
            like = own.new_empty((1, own.shape[1], self.options.m, own.shape[3]), device="meta")
            return inputs.normal(name, 0, like, deviation)

        keys_and_values = whole("k", self.k), whole("v", self.v)
        return [
            whole("q", self.q, _QUERY_DEVIATION),
            *keys_and_values,
            whole("grad", self.q, _GRAD_DEVIATION),
        ]

    def own_tokens(self, whole: Tensor) -> Tensor:
        return layouts.split_sequence(whole, self.world, dim=2, layout=self.options.layout)

    def fill(self, inputs: Inputs) -> None:
        for own, whole in zip((self.q, self.k, self.v, self.grad), self.whole_sequence(inputs), strict=True):
            own.copy_(self.own_tokens(whole))

    def passes(self, attend: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        """The result, and with `--backward` the gradients, from q, k, v and the result's gradient."""
        inputs = [x.detach().requires_grad_(self.options.backward) for x in tensors[:3]]
        out = attend(*inputs)
        return [out.detach(), *(torch.autograd.grad(out, inputs, tensors[3]) if out.requires_grad else ())]

    def checks(self, inputs: Inputs) -> list[Check]:
        def by_torch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            return scaled_dot_product_attention(q, k, v, is_causal=self.options.causal)

        wanted = map(self.own_tokens, self.passes(by_torch, self.whole_sequence(inputs)))
        names, allowed = ("result", "grad of q", "grad of k", "grad of v"), tolerance(self.q, _ROUNDINGS)
        return [Check(*check, allowed) for check in zip(names, self.results, wanted, strict=False)]

    def subjects(self) -> Contenders:
        def subject(algorithm: str) -> Contender:
            how: Figures = {
                "causal": self.options.causal,
                "layout": self.options.layout,
                "algorithm": algorithm,
            }

            def run(_: Stopwatch) -> None:
                tensors = (self.q, self.k, self.v, self.grad)
                results = self.passes(lambda q, k, v: attention(q, k, v, self.world, **how), tensors)
                for kept, result in zip(self.results, results, strict=False):
                    kept.data = result  # a copy would be timed

            return run

        return {name: subject(name) for name in self.chosen}

    def used(self, subject: str) -> Figures:
        return {"algorithm": self.chosen[subject], "requested_algorithm": subject}

    def by_head(self) -> list[Tensor]:
        """This rank's heads of the whole sequence, with copies of keys that several ranks' heads share."""
        copies = ulysses.copies_of_keys(self.options.kv_heads, self.world.size)
        tensors = self.q, self.k.repeat_interleave(copies, 1), self.v.repeat_interleave(copies, 1), self.grad
        return [ops.all_to_all(x, self.world, scatter_dim=1, gather_dim=2) for x in tensors]

    def fastest_kernel(self, by_head: Sequence[Tensor], pick_fastest: PickFastest) -> Contender:
        """Of torch's kernels, each with torch's own derivative."""
        (q, k, v, _), causal, scale = by_head, self.options.causal, self.options.head_dim**-0.5

        def contender(forward: Callable[..., Any]) -> Contender:
            return lambda _: self.passes(lambda *qkv: forward(*qkv, causal, scale)[0], by_head)

        forms = {kernel.name: contender(kernel.forward) for kernel in local.kernels_for(q, k, v, causal)}
        self.kernel = pick_fastest(forms)
        return forms[self.kernel]

    def all_to_alls(self, by_head: Sequence[Tensor]) -> Contender:
        """Flat ones, of q, k, v and the result. Their gradients are as large."""
        messages = [x.view(-1) for x in by_head] * (2 if self.options.backward else 1)
        return lambda _: [ops.all_to_all(x, self.world) for x in messages]

    def all_gathers(self, pick_fastest: PickFastest) -> Contender:
        """One of the keys and values together, and a reduce-scatter of their gradients."""
        own = torch.cat([self.k, self.v]).view(-1)
        whole = own.new_empty(self.world.size * len(own))
        exchanges = [Exchange("all_gather", own, whole), Exchange("reduce_scatter", whole, own)]
        needed = exchanges if self.options.backward else exchanges[:1]
        return _in_a_row(*(exchange.fastest(self.world, pick_fastest)[1] for exchange in needed))

    def transfers_of(self, subject: str) -> str:
        return "all_to_all" if self.chosen[subject] == "ulysses" else "all_gather"

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        if self.options.heads % self.world.size:
            return {}
        by_head = self.by_head()
        contenders = {"attention_alone": self.fastest_kernel(by_head, pick_fastest)}
        for kind in dict.fromkeys(map(self.transfers_of, self.chosen)):
            transfers = self.all_to_alls(by_head) if kind == "all_to_all" else self.all_gathers(pick_fastest)
            contenders[f"{kind} alone"] = transfers
            contenders[f"{kind} unfused"] = _in_a_row(transfers, contenders["attention_alone"])
        return contenders

    def figures(self, subject: str, timings: Timings) -> Figures:
        options, ms, kind = self.options, timings[subject].ms, self.transfers_of(subject)
        products = (7 if options.backward else 2) / (2 if options.causal else 1)
        flops = 2 * products * options.m**2 * options.heads * options.head_dim
        figures = total(timings[subject]) | {"tflops": flops / ms / 1e9}
        if "attention_alone" not in timings:
            return figures
        alone, comm = timings["attention_alone"].ms, timings[f"{kind} alone"].ms
        unfused = timings[f"{kind} unfused"].ms
        return figures | {
            "attention_alone_ms": alone,
            "attention_alone_kernel": self.kernel,
            "comm_alone_ms": comm,
            "comm_alone_algorithm": kind,
            "unfused_ms": unfused,
            "floor_ms": max(alone, comm),
            "speedup": unfused / ms,
            "comm_hidden": (unfused - ms) / comm,
        }
