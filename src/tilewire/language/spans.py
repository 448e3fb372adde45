"""Spans for `world.trace`. While a trace is on, `peers` is unsigned; otherwise they compile away."""

import triton
import triton.language as tl

from tilewire.language import layout
from tilewire.language.memory import linear_program_id, pointee, word
from tilewire.language.target import backend, clock


@triton.constexpr_function
def _kind_code(kind: str) -> int:
    kinds = ("compute", "comm", "wait")
    if kind not in kinds:
        raise ValueError(f"a span's kind must be one of {kinds}, not {kind!r}")
    return kinds.index(kind)


@triton.constexpr_function
def _name_word(name: str, index: int) -> int:
    """The name travels in the span, as a kernel from the cache could not register it with the host."""
    return int.from_bytes(name.encode()[8 * index : 8 * index + 8].ljust(8, b"\0"), "little", signed=True)


@triton.jit
def _claim_slots(peers, count):
    """Only the first thread gets the result, and only it stores scalars, so nothing waits for the atomic."""
    if backend() == "cuda":
        slot = tl.inline_asm_elementwise(
            "{ .reg .pred on; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 on, t, 0; mov.b64 $0, 0; "
            "@on atom.relaxed.gpu.global.add.u64 $0, [$1], $2; }",
            "=&l,l,l",
            [word(peers, layout.SPANS).to(tl.int64), tl.cast(count, tl.int64)],
            tl.int64,
            is_pure=False,
            pack=1,
        )
    else:
        slot = tl.atomic_add(word(peers, layout.SPANS), count, sem="relaxed", scope="gpu")
    return slot


@triton.jit
def reserve_spans(peers, count):
    """Room for `count` spans. A loop that asked for each in turn would stall on the answer."""
    if peers.dtype.element_ty.is_int_unsigned():
        room = (pointee(peers, layout.TRACE_END), _claim_slots(peers, count))
    else:
        room = (0, 0)
    return room


@triton.jit
def now(peers):
    return clock() if peers.dtype.element_ty.is_int_unsigned() else 0


@triton.jit
def begin_reserved(peers, room, index):
    end, first = room
    return end, first + index, now(peers)


@triton.jit
def span_begin(peers):
    """Start a span of this program's time, and return it for `span_end`."""
    return begin_reserved(peers, reserve_spans(peers, 1), 0)


@triton.jit
def span_end(span, peers, kind: tl.constexpr, name: tl.constexpr = None, tile=-1):
    """Record `span` as "compute", "comm" or "wait", with a `name` of up to 16 bytes and a `tile` number."""
    KIND: tl.constexpr = _kind_code(kind)
    if peers.dtype.element_ty.is_int_unsigned():
        NAME: tl.constexpr = kind if name is None else name
        end, slot, start = span
        record, fits = end + slot * layout.SPAN_WORDS, slot < 0
        tl.store(record, start, mask=fits)
        tl.store(record + 1, clock(), mask=fits)
        tl.store(record + 2, linear_program_id().to(tl.int64) * 4 + KIND, mask=fits)
        tl.store(record + 3, tile, mask=fits)
        tl.store(record + 4, _name_word(NAME, 0), mask=fits)
        tl.store(record + 5, _name_word(NAME, 1), mask=fits)


@triton.jit
def record_wait(peers, start, polls, NAME: tl.constexpr):
    """A wait that one poll ends is not worth a span, except in the interpreter, where a poll is slow."""
    if NAME is not None and peers.dtype.element_ty.is_int_unsigned():  # noqa: SIM102 (known at compile time)
        if (polls > 1) | (backend() == "cpu"):
            end, slot = reserve_spans(peers, 1)
            span_end((end, slot, start), peers, "wait", NAME)
