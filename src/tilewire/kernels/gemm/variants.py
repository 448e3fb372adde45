"""The GEMM alone, feeding a collective, and fed by one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.gemm.mainloop import Weights, multiply
from tilewire.kernels.gemm.schedule import wait_rows
from tilewire.kernels.protocol import begin, kernel, on_its_own, signal_progress
from tilewire.language import span_end
from tilewire.language.target import finish_descriptor_stores, launch_dependents, wait_for_primary


class Product(NamedTuple):
    """[segments, m, n]: a descriptor, or a pointer where rows are not 16-byte aligned."""

    c: Any
    segment_stride: Any  # of a pointer


@triton.jit
def as_given(call, schedule, a, unit, SPEC):
    return a, unit.segment, True


@triton.jit
def _once_gathered(call, schedule, a, unit, SPEC):
    """Our own shard is read where it lies, so the first tiles wait for nothing."""
    own, gathered, gather = a
    ok = wait_rows(call, schedule, gather, unit)
    if unit.segment % schedule.shards == call.me:
        rows, batch = own, unit.segment // schedule.shards
    else:
        rows, batch = gathered, unit.segment
    return rows, batch, ok


@triton.jit
def window(schedule, row, column, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The offsets of a block in a matrix of the product's shape, and their mask."""
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return rows.to(tl.int64) * stride + columns, (rows < schedule.m) & (columns < schedule.n)


@triton.jit
def _store_block(schedule, product, total, unit, column):
    if not isinstance(product.c, tl.tensor):
        block = total.to(product.c.dtype).reshape(1, total.shape[0], total.shape[1])
        product.c.store([unit.segment, unit.row, column], block)
    else:
        at, mask = window(schedule, unit.row, column, schedule.n, total.shape[0], total.shape[1])
        tl.store(product.c + unit.segment * tl.cast(product.segment_stride, tl.int64) + at, total, mask=mask)


@triton.jit
def _store_in_strips(schedule, product, total, unit, column):
    """A tile passes through shared memory, and halves or quarters leave room there for another stage."""
    WIDTH: tl.constexpr = 64 if isinstance(product.c, tl.tensor) else product.c.block_shape[2]
    strips = (total,)
    for _ in tl.static_range(2):
        if strips[0].shape[1] > WIDTH:
            halves = ()
            for i in tl.static_range(len(strips)):
                pairs = tl.reshape(strips[i], (total.shape[0], 2, strips[i].shape[1] // 2))
                left, right = tl.split(tl.permute(pairs, (0, 2, 1)))
                halves += (left, right)
            strips = halves
    for i in tl.static_range(len(strips)):
        _store_block(schedule, product, strips[i], unit, column + i * strips[i].shape[1])


@triton.jit
def _store(schedule, product, totals, unit):
    for i in tl.static_range(len(totals)):
        _store_in_strips(schedule, product, totals[i], unit, unit.column + i * totals[0].shape[1])


@triton.jit
def store(call, schedule, product, totals, unit, complete, timed):
    if complete:
        _store(schedule, product, totals, unit)
    span_end(timed, call.peers, "compute", "multiply", unit.tile)


@triton.jit
def store_and_signal(call, schedule, product, totals, unit, complete, timed):
    """Signal how many of this program's units are in memory."""
    finish_descriptor_stores()  # those of the unit before, which have had time, so this does not stall
    if complete:
        _store(schedule, product, totals, unit)
    at_once = (schedule.signals_at_once != 0) | (unit.index + schedule.programs >= schedule.full_width_units)
    if at_once:
        finish_descriptor_stores()
    signal_progress(call, unit.index // schedule.programs + at_once.to(tl.int32))
    span_end(timed, call.peers, "compute", "multiply", unit.tile)


@kernel
def tilewire_gemm(
    a,
    b,
    narrow_b,
    bias,
    partials,
    c,
    segment_stride: tl.int64,
    schedule,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
):
    call = on_its_own(peers)
    weights, product = Weights(b, narrow_b, bias, partials), Product(c, segment_stride)
    multiply(call, schedule, a, weights, product, SPEC, as_given, store, True)


@kernel
def tilewire_gemm_producer(
    a,
    b,
    narrow_b,
    bias,
    partials,
    c,
    segment_stride: tl.int64,
    schedule,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
):
    launch_dependents()
    weights, product = Weights(b, narrow_b, bias, partials), Product(c, segment_stride)
    multiply(
        begin(peers, launch_token), schedule, a, weights, product, SPEC, as_given, store_and_signal, True
    )


@kernel
def tilewire_gemm_consumer(
    own,
    a,
    b,
    narrow_b,
    bias,
    partials,
    c,
    segment_stride: tl.int64,
    schedule,
    gather,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
):
    weights, product = Weights(b, narrow_b, bias, partials), Product(c, segment_stride)
    multiply(
        begin(peers, launch_token),
        schedule,
        (own, a, gather),
        weights,
        product,
        SPEC,
        _once_gathered,
        store,
        False,
    )
    wait_for_primary()
