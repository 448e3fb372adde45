"""The experts of a mixture in `transformers`, of which each rank holds some."""

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn

from tilewire import ops
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers import quantized
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.layout import Layout
from tilewire.ops import Config
from tilewire.ops.fp8 import GROUP
from tilewire.runtime import World

# By their classes in `transformers` and in torch: the gates that our GEMM applies in its epilogue.
_GATES = {
    "SiLUActivation": "silu",
    "SiLU": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
}


def are_experts(module: nn.Module) -> bool:
    """Whether it follows the interface of `transformers` for experts, and holds nothing but their weights."""
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
        return False
    held = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    return held == {*_names(module)} and not getattr(module, "has_post_expert_norm", False)


def _names(experts: Any) -> list[str]:
    weights = ["gate_up_proj" if experts.has_gate else "up_proj", "down_proj"]
    return weights + [f"{name}_bias" for name in weights] if experts.has_bias else weights


def are_quantized_experts(module: nn.Module) -> bool:
    has_norm = getattr(module, "has_post_expert_norm", False)
    return quantized.is_quantized(module) and hasattr(module, "_apply_gate") and not has_norm


def count_experts(experts: Any) -> int:
    return len(experts.down_proj)


def run_experts(experts: Any, x: Tensor, ids: Tensor, weights: Tensor, world: World, **how: Any) -> Tensor:
    """`tw.moe` on the parameters of a module that holds this rank's experts."""
    first, down, *biases = [meshes.local(getattr(experts, name)) for name in _names(experts)]
    if experts.is_transposed:
        first, down = first.mT, down.mT
    if biases:
        how |= {"gate_up_bias": biases[0], "down_bias": biases[1]}
    return ops.moe(x, ids, weights, first, down, world, activation=_activation(experts), **how).to(x.dtype)


def _activation(experts: Any) -> Any:
    if not experts.has_gate:
        return experts.act_fn
    is_usual = type(experts)._apply_gate.__name__ == "_default_apply_gate"
    return (is_usual and _GATES.get(type(experts.act_fn).__name__)) or experts._apply_gate


class ParallelExperts(ParallelLayer):
    """Rank r holds the r-th run of E/W experts. All are given the same tokens, and get the whole sum."""

    _scales: tuple[str, ...] = ()  # their names, if the weights are in fp8

    def _shard(self, experts: Any, world: World, config: Config | None) -> None:
        if (count := count_experts(experts)) % world.size:
            raise ValueError(f"{count} experts do not divide among {world.size} ranks; leave them whole")
        self._adopt_as_it_is(experts, world)
        self._gemm_config = config  # `config` is the model's
        if quantized.is_quantized(experts):
            _require_whole_blocks(experts, world)
            self._scales = tuple(name + quantized.SCALE for name in _names(experts))
        for name in (*_names(experts), *self._scales):
            self._own(name, getattr(experts, name), Layout(0, (count,)))

    def _new_whole(self) -> nn.Module:
        raise ValueError("experts have no initial values of their own; call the model's init_weights()")

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        """Models differ in what they call the ids and the weights."""
        ids, weights = sorted([*routing, *named.values()], key=Tensor.is_floating_point) if named else routing
        return self._compute(hidden_states, ids, weights)

    def _compute(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        how: dict[str, Any] = {"replicated": True, "config": self._gemm_config}
        if not self._scales:
            return run_experts(self, x, ids, weights, self.world, **how)
        with torch.no_grad():
            first, down = [meshes.local(getattr(self, name)).float() for name in self._scales]
            y = run_experts(self, x, ids, weights, self.world, gate_up_scale=first, down_scale=down, **how)
        if torch.is_grad_enabled():
            own = [meshes.local(getattr(self, name)) for name in self._layouts]
            y = quantized.WithoutGradient.apply(self._name, y, x, weights, *own)
        return y


def _require_whole_blocks(experts: Any, world: World) -> None:
    quantized.require_block_scales(experts, _names(experts), world)
    _, hidden, width = experts.down_proj.shape
    if width % GROUP or hidden % 16:
        raise ValueError(
            f"experts in fp8 need a width that is a multiple of {GROUP} and a hidden size that is one of 16, "
            f"and these are {width} and {hidden}; give a plan that leaves them out"
        )


@functools.cache
def _parallel_type(whole: type[nn.Module]) -> Any:
    """The model still knows it by its class, and it keeps its own gate."""
    return type(f"Parallel{whole.__name__}", (ParallelExperts, whole), {})


def shard_experts(experts: nn.Module, world: World, config: Config | None) -> ParallelExperts:
    layer: ParallelExperts = _parallel_type(cast(Any, type(experts)))._of(experts, world, config)
    return layer
