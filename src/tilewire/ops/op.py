"""Declaring an operation. Eager calls, torch operators, clusters, tuning and tests follow from an `Op`."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import torch

from tilewire.ops.config import Config, KernelConfig
from tilewire.runtime import Hardware, Speeds


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


class Machine(Protocol):
    """What algorithms, grids and costs may depend on. It is the same on all ranks."""

    size: int
    mode: str
    link: str
    hardware: Hardware
    speeds: Speeds
    has_atomics: bool


class Spec(NamedTuple):
    """A tensor that does not exist yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class GemmShape(NamedTuple):
    """One rank multiplies `segments` matrices of (m, k) by one of (k, n). No tile straddles two segments."""

    segments: int
    m: int
    n: int
    k: int

    def as_one_matrix(self) -> "GemmShape":
        return GemmShape(1, self.segments * self.m, self.n, self.k)


class Problem(NamedTuple):
    """A call that has passed its checks, without its tensors. Its text is the key in users' tuning caches.

    A server's token count lies in the first input's dimensions from `token_dim` up to the last but one,
    and is a multiple of `token_multiple`. With a `token_dim` of None, the shape is fixed.
    """

    op: "Op"
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]  # of the inputs
    options: tuple[tuple[str, Any], ...]
    outputs: tuple[Spec, ...]
    token_dim: int | None = 0
    token_multiple: int = 1
    gemm: GemmShape | None = None
    collective: "Problem | None" = None  # the communication of a fused GEMM, as a call of its own
    on_all_ranks: "Problem | None" = None  # where ranks' sizes may differ: the rest, which gives the text

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shapes[0]) * self.dtype.itemsize

    @property
    def communication(self) -> "Problem":
        return self.collective or self

    @property
    def message_bytes(self) -> int:
        """The larger of the communication's input and output."""
        communication = self.communication
        outputs = (communication.on_all_ranks or communication).outputs
        return max(communication.input_bytes, outputs[0].nbytes if outputs else 0)

    @property
    def arguments(self) -> dict[str, Any]:
        """The options that the user gave, as against those that were read off the tensors."""
        return {name: value for name, value in self.options if name in self.op.option_names}

    def option(self, name: str) -> Any:
        return dict(self.options).get(name)

    def __str__(self) -> str:
        if self.on_all_ranks:
            return str(self.on_all_ranks)
        shapes = ", ".join([str(tuple(shape)) for shape in self.shapes])
        options = "".join([f", {name}={value!r}" for name, value in self.options])
        return f"{self.op.name}({shapes}, dtype={self.dtype}{options})"


def ragged(
    op: "Op",
    dtype: torch.dtype,
    shapes: tuple[tuple[int, ...], ...],
    options: tuple[tuple[str, Any], ...],
    outputs: tuple[Spec, ...],
) -> Problem:
    """A call whose outputs' sizes differ between ranks. `shapes` has only the sizes that do not."""
    alike = Problem(op, dtype, shapes, options, (), token_dim=None)
    return alike._replace(outputs=outputs, on_all_ranks=alike)


@dataclass(frozen=True)
class Traffic:
    """What a collective's algorithm moves, by the number of ranks, for each byte of one rank's input."""

    link: Callable[[int], Fraction]  # sent to other ranks, on average
    memory: Callable[[int], float]  # read and written in one rank's memory
    staging: Callable[[int], float]  # more of that, where peers cannot read the input where it lies
    barriers: int  # and one more for staging
    copies: Callable[[int], int] | None = None  # for each chunk, if copy engines carry it
    pcie_efficiency: float = 1
    mostly_reads: bool = False
    leaves_at_once: bool = False  # with no closing barrier
    shard_by_shard: bool = False  # by a kernel, which then needs a staging pass on any link


def to_everyone(ranks: int) -> Fraction:
    return Fraction(ranks - 1)


def scattered(ranks: int) -> Fraction:
    return Fraction(ranks - 1, ranks)


def twice_scattered(ranks: int) -> Fraction:
    return 2 * scattered(ranks)


LOCAL = Traffic(lambda ranks: Fraction(0), lambda ranks: 0, lambda ranks: 0, barriers=0)


class Placement(Enum):
    """How an algorithm's programs share the SMs."""

    IN_TURN = auto()  # each kernel has them all
    ONE_KERNEL = auto()  # the programs that multiply also communicate
    ONE_WAVE = auto()  # and wait for each other, so that all must be resident
    SHARED_SMS = auto()  # two kernels run on each SM, where programmatic dependent launch allows that
    SEPARATE_SMS = auto()


@dataclass(frozen=True, eq=False)
class Algorithm:
    """`steps(plan, *inputs, *outputs, **options)` adds the work to a plan, and runs nothing.

    `obstacle` says why it cannot serve a call, if so. `auto` takes only those that add in fp32 in rank order,
    so that its choice never shows in a sum over ranks.
    """

    steps: Callable[..., None]
    traffic: Traffic
    cost: Callable[[Problem, "Algorithm", KernelConfig, Machine], float]  # in seconds
    obstacle: Callable[[Problem, Machine], str | None] = lambda problem, machine: None
    placement: Placement = Placement.IN_TURN
    automatic: bool = True
    deterministic: bool = True
    vendor_gemm: bool = False
    splits_k: bool = True
    work_per_byte: int = 1  # times a plain sum's, so it takes as many times the programs to fill a slow link
    any_width: bool = True  # of tiles, and not only powers of two


@dataclass(eq=False)
class Op:
    """An operation. `schema` is its torch operator's: first the tensors, and then the options.

    Attributes:
        function: what users call, unless it is only a part of what they call.
        infer: `infer(ranks, *inputs, *options)` checks a call and gives its `Problem`. It reads only shapes
            and types, as it also serves fake tensors.
        reference: what a rank gets, in plain torch. An input that it annotates as a sequence is every rank's.
        backward: `backward(ctx, *grads)` gives the inputs' gradients. `ctx` has `options`, `world`, and as
            `saved_tensors` what `save(result, *inputs, *options)` picked.
        multinode: `multinode(hierarchy, *inputs, *outputs, **options)` gives a cluster's chunks of work.
        samples: for a number of ranks, keyword arguments of `function`, with a shape or `Spec` for a tensor.
        degenerate: the steps of a GEMM that has nothing to overlap, with one rank or no elements.
        in_place: for each of the first outputs, the index of an input whose memory it may overwrite.
        token_inputs: how many of the first inputs have a row for each token.
        inputs_like: where those differ in shape, `inputs_like(problem, first, inputs)` gives a call's inputs
            as meta tensors, from a `first` with another token count.
        variants: for a `ragged` call, the options that another token count may bring, given a `Config`.
        communicates_first: whether the GEMM waits for the communication, and not the other way round.
        extra_result: an option that only adds a result, and the algorithms that need more work to make it.
        settings: torch's global settings that a call with this first input depends on.
        follows_calls: false if it uses nothing of the world's, and so need not wait for earlier calls.
    """

    schema: str
    infer: Callable[..., Problem]
    algorithms: Mapping[str, Algorithm]
    reference: Callable[..., Any] = NotImplemented
    function: Callable[..., Any] | None = None
    samples: Callable[[int], Sequence[dict[str, Any]]] = lambda ranks: ()
    backward: Callable[..., tuple[Any, ...]] | None = None
    multinode: Callable[..., Any] | None = None
    save: Callable[..., Sequence[Any]] = lambda *_: ()
    degenerate: Callable[..., None] | None = None
    in_place: tuple[int, ...] = ()
    token_inputs: int = 1
    inputs_like: Callable[[Problem, Any, Sequence[Any]], list[Any]] | None = None
    variants: Callable[[Config], Sequence[dict[str, Any]]] | None = None
    communicates_first: bool = False
    extra_result: tuple[str, tuple[str, ...]] | None = None
    autocast: bool = False
    settings: Callable[[Any], Hashable] | None = None
    follows_calls: bool = True

    # Registration makes these.
    operator: Any = field(init=False)
    eager_autograd: Any = field(init=False)

    def __post_init__(self) -> None:
        parsed = torch._C.parse_schema(self.schema)
        self.name: str = parsed.name
        self.input_names = [arg.name for arg in parsed.arguments if "Tensor" in str(arg.type)]
        self.option_names = [arg.name for arg in parsed.arguments[len(self.input_names) :]]
        self.optional = {arg.name for arg in parsed.arguments if "Optional" in str(arg.type)}
        self.list_names = {arg.name for arg in parsed.arguments if "List" in str(arg.type)} & {
            *self.input_names
        }
        self.takes_lists = bool(self.list_names)
        self.result_type: type | None = None  # that holds the outputs, unless there is one
        if len(parsed.returns) > 1 or "List" in str(parsed.returns[0].type):
            self.result_type = tuple if len(parsed.returns) > 1 else list

    def result(self, outputs: Sequence[Any]) -> Any:
        return outputs[0] if self.result_type is None else self.result_type(outputs)


OPS: dict[str, Op] = {}  # those that users call directly
