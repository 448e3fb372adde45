"""The GEMM alone, feeding a collective, and fed by one."""

import triton
import triton.language as tl

from tilewire.kernels.gemm.mainloop import Weights, multiply, multiply_half, multiply_units, start_multiplying
from tilewire.kernels.gemm.schedule import next_units, wait_rows
from tilewire.kernels.protocol import begin, kernel, on_its_own, signal_progress
from tilewire.language import span_end
from tilewire.language.blocks import block_extent, cut_block, store_block
from tilewire.language.target import finish_descriptor_stores, launch_dependents, on_hopper, wait_for_primary


@triton.jit
def as_given(call, schedule, a, unit, SPEC):
    return a, unit.segment, True


@triton.jit
def _own_or_gathered(call, schedule, a, unit, SPEC):
    """Our own shard is read where it lies, so the first tiles wait for nothing."""
    own, gathered, ok = a
    if unit.segment % schedule.shards == call.me:
        rows, batch = own, unit.segment // schedule.shards
    else:
        rows, batch = gathered, unit.segment
    return rows, batch, ok


@triton.jit
def _once_gathered(call, schedule, a, unit, SPEC):
    own, gathered, gather = a
    ok = wait_rows(call, schedule, gather, schedule.units)
    return _own_or_gathered(call, schedule, (own, gathered, ok), unit, SPEC)


@triton.jit
def window(schedule, row, column, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The offsets of a block in a matrix of the product's shape, and their mask."""
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return rows.to(tl.int64) * stride + columns, (rows < schedule.m) & (columns < schedule.n)


@triton.jit
def _store_in_strips(product, total, unit, column):
    """A tile passes through shared memory, and halves or quarters leave room there for another stage."""
    strips = cut_block(total, 1, block_extent(product, 1))
    for i in tl.static_range(len(strips)):
        store_block(product, unit.segment, unit.row, column + i * strips[i].shape[1], strips[i])


@triton.jit
def _store(product, totals, unit):
    for i in tl.static_range(len(totals)):
        _store_in_strips(product, totals[i], unit, unit.column + i * totals[0].shape[1])


@triton.jit
def store(call, schedule, product, totals, unit, complete, timed):
    if complete:
        _store(product, totals, unit)
    span_end(timed, call.peers, "compute", "multiply", unit.tile)


@triton.jit
def store_and_signal(call, schedule, product, totals, unit, complete, timed):
    """Signal how many of this program's units are in memory."""
    finish_descriptor_stores()  # those of the unit before, which have had time, so this does not stall
    if complete:
        _store(product, totals, unit)
    at_once = (schedule.signals_at_once != 0) | (unit.index + schedule.programs >= schedule.full_width_units)
    if at_once:
        finish_descriptor_stores()
    signal_progress(call, unit.index // schedule.programs + at_once.to(tl.int32))
    span_end(timed, call.peers, "compute", "multiply", unit.tile)


@kernel
def tilewire_gemm(
    a, b, narrow_b, bias, partials, scales, c, schedule, peers, launch_token: tl.int64, SPEC: tl.constexpr
):
    weights = Weights(b, narrow_b, bias, partials, scales)
    multiply(on_its_own(peers), schedule, a, weights, c, SPEC, as_given, store, True)


@kernel
def tilewire_gemm_producer(
    a, b, narrow_b, bias, partials, scales, c, schedule, peers, launch_token: tl.int64, SPEC: tl.constexpr
):
    launch_dependents()
    weights = Weights(b, narrow_b, bias, partials, scales)
    multiply(begin(peers, launch_token), schedule, a, weights, c, SPEC, as_given, store_and_signal, True)


@kernel
def tilewire_gemm_consumer(
    own,
    a,
    b,
    narrow_b,
    bias,
    partials,
    scales,
    c,
    schedule,
    gather,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
):
    """A flattened loop cannot wait, so it waits between runs of units whose rows have arrived."""
    FLATTEN: tl.constexpr = on_hopper()  # on Blackwell that would take more shared memory than there is
    call, weights = begin(peers, launch_token), Weights(b, narrow_b, bias, partials, scales)
    first, spans = call.program, start_multiplying(call, schedule)
    while first < schedule.full_width_units:
        stop = next_units(call, schedule, gather, first)
        rows = (own, a, wait_rows(call, schedule, gather, stop))
        multiply_units(
            call, schedule, rows, weights, c, first, stop, spans, SPEC, _own_or_gathered, store, FLATTEN
        )
        first += tl.cdiv(stop - first, schedule.programs) * schedule.programs
    multiply_half(call, schedule, (own, a, gather), weights, c, spans, SPEC, _once_gathered, store)
    wait_for_primary()
