"""A call that moves no data, and fails unless all ranks give attention the same options.

The collectives that attention is made of compare their shapes, but know nothing of its mask or scale.
"""

from typing import Any

from torch import Tensor

from tilewire.ops.attention.blocks import Call
from tilewire.ops.core import Plan, Shaped, dispatch, register
from tilewire.ops.op import LOCAL, Algorithm, Op, Problem, Spec
from tilewire.ops.transport.hierarchical import Hierarchy, Stages
from tilewire.ops.tuning import cost_model


def compare_options(call: Call, q: Tensor) -> None:
    dispatch(_OP, call.world, (q.detach(),), (call.causal, call.scale, call.layout), None, "auto", None)


def _infer(ranks: int, q: Shaped, *options: Any) -> Problem:
    named = tuple(zip(_OP.option_names, options, strict=True))
    return Problem(_OP, q.dtype, (q.shape,), named, (Spec((0,), q.dtype),), token_dim=None)


def _handshake(plan: Plan, *_: Tensor, **options: Any) -> None:
    plan.handshake()


def _across_nodes(levels: Hierarchy, q: Tensor, _: Tensor, **options: Any) -> list[Stages]:
    """Every call of a cluster is compared between the nodes, so only this node's ranks are left."""
    compare_options(Call(levels.node, **options), q)
    return []


_OP: Op = register(
    Op(
        "attention_options(Tensor q, bool causal, float scale, str layout) -> Tensor",
        infer=_infer,
        algorithms={"handshake": Algorithm(_handshake, LOCAL, cost_model.collective)},
        multinode=_across_nodes,
    )
)
