"""Keeping a GEMM's programs in step, so that they go on sharing operands in the L2 cache.

A program that falls behind its wave reads everything from memory, which slows it further. So each says which
wave it is in, and after a tile waits for those that are still in the same one. This orders nothing: the wait
is short and bounded, and passes over any program that has not started, has ended or is further behind.
"""

import triton
import triton.language as tl

from tilewire.language import layout
from tilewire.language.memory import word
from tilewire.language.target import hopper_or_later

# With a thread for each program, in one piece: Triton pipelines no loop in which it sees another.
_ANNOUNCE_AND_WAIT = tl.constexpr("""{
    .reg .pred p; .reg .b32 thread, polls; .reg .b64 place, wave;
    setp.eq.s32 p, $5, 0; @p bra SKIP;
    mov.u32 thread, %tid.x; mad.wide.u32 place, thread, 8, $1;
    setp.eq.u32 p, thread, $2; @p st.relaxed.gpu.global.b64 [place], $3;
    setp.ge.u32 p, thread, $5; setp.eq.or.s64 p, $4, 0, p; @p bra MEET;
    mov.u32 polls, 0;
    POLL: ld.relaxed.gpu.global.b64 wave, [place]; add.u32 polls, polls, 1;
    setp.eq.s64 p, wave, $4; setp.lt.and.u32 p, polls, 256, p; @p bra POLL;
    MEET: bar.sync 0;
    SKIP: mov.b32 $0, 0;
}""")


@triton.jit
def enter_wave(call, wave, paced):
    """Waves count from 1, and 0 is for leaving. It does nothing unless `paced`."""
    if hopper_or_later():
        waves, wave = word(call.peers, layout.WAVES).to(tl.int64), tl.cast(wave, tl.int64)
        operands = [
            waves,
            call.program,
            wave,
            tl.maximum(wave - 1, 0),
            tl.where(paced != 0, call.programs, 0),
        ]
        tl.inline_asm_elementwise(_ANNOUNCE_AND_WAIT, "=r,l,r,l,l,r", operands, tl.int32, False, 1)
