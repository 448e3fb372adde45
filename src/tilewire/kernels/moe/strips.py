"""What dispatch and combine walk through: strips, which are some columns of one token, on all ranks at once.

So a round holds the same number of strips however skewed the routing is, and the workspace never grows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewire.language.blocks import known_multiple


class Strips(NamedTuple):
    tokens: tl.int32  # this rank's own
    capacity: tl.int32  # the most that any rank has
    rows: tl.int32  # of this rank's experts
    hidden: tl.int32
    width: tl.int32


@triton.jit
def count_strips(strips):
    return tl.cast(strips.capacity, tl.int64) * tl.cdiv(strips.hidden, strips.width)


@triton.jit
def locate(strips, strip, VECTOR: tl.constexpr):
    """A strip's token, its first column and its width; and the length of a whole row."""
    hidden, width = known_multiple(strips.hidden, VECTOR), known_multiple(strips.width, VECTOR)
    token, column = strip // tl.cdiv(hidden, width), (strip % tl.cdiv(hidden, width)).to(tl.int32) * width
    return token, column, tl.minimum(width, hidden - column), tl.cast(hidden, tl.int64)


@triton.jit
def places_of(places, strips, source, token, slot, mask, TOP_K: tl.constexpr):
    """They are checked, so that not even those of a routing that failed lead to a stray access.

    Callers load them as vectors and then make columns of them: Triton would load a column once for each
    element that a thread holds of a row.
    """
    place = tl.load(places + (source * strips.capacity + token) * TOP_K + slot, mask=mask, other=-1)
    return tl.where(place < strips.rows, place, -1)


@triton.jit
def along_rows(starts, columns, VECTOR: tl.constexpr):
    """Pointers into rows whose `starts` were chosen by `tl.where`, which loses their alignment."""
    pointers = starts[:, None] + columns
    if VECTOR > 1:
        pointers = tl.multiple_of(pointers, [16, 16])
    return pointers
