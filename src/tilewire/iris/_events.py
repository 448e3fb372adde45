"""Iris's trace events, which a kernel records as spans with some further words beside each."""

import triton
import triton.language as tl

from tilewire.iris._aggregates import aggregate, as_field
from tilewire.iris.device.utils import get_cu_id, get_xcc_id
from tilewire.language import layout, span_begin, span_end
from tilewire.language.memory import pointee
from tilewire.language.target import clock, python_builtin

_REMOTE_ACCESSES = (
    "load store get put copy atomic_add atomic_sub atomic_cas atomic_xchg atomic_xor atomic_and atomic_or "
    "atomic_min atomic_max"
)
EVENT_NAMES = dict(enumerate(_REMOTE_ACCESSES.split()))
EVENT_NAMES |= {1024: "fetch", 2048: "compute", 2049: "reduce", 3072: "wait", 3073: "barrier"}

DETAILS = ("event_id", "pid_m", "pid_n", "target_rank", "xcc_id", "cu_id", "address", "payload_size")
_DETAIL_WORDS = tl.constexpr(len(DETAILS))

# Spans read only two words of a table, so events have one of their own. It has a third, like TRACE_END.
DETAILS_END = layout.SPANS + 1


@aggregate
class TraceEvent:
    """The kinds of event, as constants: `TraceEvent().put`.

    Each device function has one. The others are `fetch`, `compute`, `reduce`, `wait` and `barrier`.
    """

    __annotations__ = dict.fromkeys(EVENT_NAMES.values(), tl.constexpr)

    @python_builtin
    def __init__(self):
        for number, name in EVENT_NAMES.items():
            setattr(self, name, tl.constexpr(number))


@triton.constexpr_function
def _kind(event_id: int) -> str:
    return "comm" if event_id < 2048 else "compute" if event_id < 3072 else "wait"


@python_builtin
def _name(event_id, _semantic=None):
    number = as_field(event_id).value
    return tl.constexpr(EVENT_NAMES.get(number, f"unknown_{number}"))


@triton.jit
def _set_end(table, slot, time):
    tl.store(pointee(table, layout.TRACE_END) + slot * layout.SPAN_WORDS + 1, time, mask=slot < 0)


@triton.jit
def _begin(table, event_id: tl.constexpr, target_rank, address, pid_m, pid_n, mask):
    lowest = tl.min(address.to(tl.int64) + tl.zeros((1,), tl.int64))
    nbytes = 0
    if mask is not None:
        chosen = tl.cast(mask, tl.int32) + tl.zeros_like(address.to(tl.int64)) + tl.zeros((1,), tl.int32)
        nbytes = tl.sum(chosen) * ((address.dtype.element_ty.primitive_bitwidth + 7) // 8)
    span = span_begin(table)
    span_end(span, table, _kind(event_id), _name(event_id))
    slot = span[1]
    _set_end(table, slot, 0)
    details = pointee(table, DETAILS_END) + slot * _DETAIL_WORDS
    values = (event_id, pid_m, pid_n, target_rank, get_xcc_id(), get_cu_id(), lowest, nbytes)
    for index in tl.static_range(_DETAIL_WORDS):
        tl.store(details + index, values[index], mask=slot < 0)
    return slot


@aggregate
class DeviceTracing:
    """A `Context`'s `tracing`. Unless it was made with `tracing=True`, its methods compile to nothing."""

    enabled: tl.constexpr
    table: tl.tensor  # null until the host enables tracing

    @python_builtin
    def __init__(self, enabled, table):
        self.enabled, self.table = as_field(enabled), table

    @triton.jit
    def record_event_start(self, event_id: tl.constexpr, target_rank, address, pid_m, pid_n, mask=None):
        """Begin an event of a kind from `TraceEvent`, and return a handle for `record_event_end`.

        It notes the lowest of the pointers `address`, and the bytes that `mask` selects, or 0 without one.
        """
        slot = tl.cast(0, tl.int64)
        if self.enabled:  # noqa: SIM102 (the outer test is made at compile time)
            if self.table.to(tl.int64) != 0:
                slot = _begin(self.table, event_id, target_rank, address, pid_m, pid_n, mask)
        return slot

    @triton.jit
    def record_event_end(self, handle):
        """End an event. One that is never ended is an instant."""
        if self.enabled:  # noqa: SIM102
            if self.table.to(tl.int64) != 0:
                _set_end(self.table, handle, clock())
