"""What a check finds: a fault, or how each module is to run."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from tilewire.nn.check.trace import Call, Value
from tilewire.nn.layers.trees import Path
from tilewire.nn.step.boundary import Side


@dataclass
class Fault(Exception):
    """Why a model cannot run as it is sharded. `describe` is given the function that names a module."""

    call: Call
    describe: Callable[[Callable[[nn.Module], str]], str]
    gathering_helps: bool = True


@dataclass
class Facts:
    """What all traces so far have shown. Facts are only ever added, so placing a model again settles."""

    partial: set[nn.Module] = field(default_factory=set)  # they work with partial gradients
    sees_all_tokens: set[nn.Module] = field(default_factory=set)
    gives_all_tokens: set[nn.Module] = field(default_factory=set)
    without_tail: set[nn.Module] = field(default_factory=set)  # see `tail_of`
    shards: dict[tuple[nn.Module, bool], set[Path]] = field(default_factory=dict)  # among inputs or outputs


@dataclass
class Setting:
    """How one module runs."""

    inputs: Side = field(default_factory=Side)
    outputs: Side = field(default_factory=Side)
    is_partial: bool = False
    is_sequence_parallel: bool = False  # of a sharded layer
    # Of a region: whether the one before it has left the sequence in slices, and whether it does.
    in_slices: tuple[bool, bool] | None = None


@dataclass
class Placement:
    settings: dict[nn.Module, Setting]
    summed: dict[tuple[nn.Module, str], bool]  # for each parameter that was used
    slices: set[Value]
