"""What happens to the tensors that enter and leave a module.

Every rank holds the complete gradient of a whole tensor, except within a module where ranks use whole tensors
differently: there each holds a part, and the parts add up to it. A boundary converts between the two, and
between whole sequences and slices of them.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tilewire.nn.layers.linear import ColumnParallelLinear
from tilewire.nn.layers.operators import divided
from tilewire.nn.layers.projections import gather_and_project
from tilewire.nn.layers.tokens import Tokens
from tilewire.nn.layers.trees import Path, map_tensors
from tilewire.ops.core import shared

KEEP = "keep"
SUM = "sum"  # the gradient comes in parts, and goes on complete
DIVIDE = "divide"  # the gradient comes complete, and goes on in parts
SPLIT = "split"
DIVIDE_AND_SPLIT = "divide and split"
GATHER = "gather"
GATHER_AND_SUM = "gather and sum"


@dataclass
class Side:
    """The conversions of a module's arguments, or of its results."""

    others: str = KEEP
    by_path: dict[Path, str] = field(default_factory=dict)
    # The layers that multiply the gathered tensor, and so can do that while it arrives.
    projections: tuple[ColumnParallelLinear, ...] = ()

    @property
    def is_idle(self) -> bool:
        return {self.others, *self.by_path.values()} == {KEEP}

    def convert(self, tree: Any, tokens: Tokens) -> Any:
        done: list[tuple[Tensor, Tensor]] = []  # self-attention may be given one tensor three times

        def once(path: Path, x: Tensor) -> Tensor:
            for before, after in done:
                if before is x:
                    return after
            done.append((x, self._convert(self.by_path.get(path, self.others), x, tokens)))
            return done[-1][1]

        return map_tensors(once, tree)

    def _convert(self, conversion: str, x: Tensor, tokens: Tokens) -> Any:
        if conversion == SUM:
            return shared(x, tokens.world._name)
        if conversion == DIVIDE:
            return divided(x, tokens.world)
        if conversion == SPLIT:
            return tokens.split(x)
        if conversion == DIVIDE_AND_SPLIT:
            return tokens.split(divided(x, tokens.world))
        if conversion == GATHER:
            return tokens.gather(x)
        if conversion == GATHER_AND_SUM:
            return gather_and_project(x, self.projections, tokens)
        return x
