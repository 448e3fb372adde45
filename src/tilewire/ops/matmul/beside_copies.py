"""One rank's GEMM, while asynchronous collectives run by copy engine.

The vendor's GEMM takes all of an SM's registers, so the kernels that pace the copies would have to wait for
it. Ours leaves them room.
"""

from torch import Tensor

from tilewire.ops.config import Config
from tilewire.ops.core import Plan, Shaped
from tilewire.ops.core.eager import run
from tilewire.ops.core.routing import is_traced
from tilewire.ops.matmul import local
from tilewire.ops.matmul.gemm import Gemm
from tilewire.ops.matmul.operands import as_matrix
from tilewire.ops.op import LOCAL, Algorithm, Machine, Op, Problem
from tilewire.ops.tuning import cost_model
from tilewire.runtime import World

_BLOCK_M, _BLOCK_N = 128, 256
# One kernel serves every token count. Splits of K would meet at counters that the world's calls use.
_CONFIG = Config(block_m=_BLOCK_M, block_n=_BLOCK_N, block_k=64, split_k=1)
_FEWEST_WAVES = 4  # below which the vendor's choice of tiles is worth more


def matmul_beside_copies(a: Tensor, b: Tensor, world: World) -> Tensor:
    """`a @ b`. It records nothing for autograd, and waits for no earlier call. A node's ranks all call it."""
    if is_traced() or not _keeps_up(a, b, world._launcher):
        return a @ b
    result: Tensor = run(OP, world.node, (a, b), (), None, "sequential", _CONFIG)
    return result


def _keeps_up(a: Tensor, b: Tensor, machine: Machine) -> bool:
    tiles = a.shape[:-1].numel() * b.shape[1] // (_BLOCK_M * _BLOCK_N)
    is_large = tiles >= _FEWEST_WAVES * machine.hardware.sms and len(b) > 0
    return is_large and a.itemsize == 2 and cost_model.is_competitive(machine)


def infer(ranks: int, a: Shaped, b: Shaped) -> Problem:
    return local.infer(ranks, a, b, None)._replace(op=OP, token_dim=None)


def _steps(plan: Plan, a: Tensor, b: Tensor, out: Tensor) -> None:
    gemm = Gemm(plan, plan.config, as_matrix(plan, a)[None], b, None)
    plan.call(gemm.beside_copies(out.view(1, -1, b.shape[1])))


# It is not registered, as it is no torch operator and no collective.
OP = Op(
    "matmul_beside_copies(Tensor a, Tensor b) -> Tensor",
    infer=infer,
    algorithms={"sequential": Algorithm(_steps, LOCAL, cost_model.in_turn)},
    follows_calls=False,
)
