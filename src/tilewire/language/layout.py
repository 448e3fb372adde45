"""Where kernels and the host keep the state that they share. Offsets count int64 words."""

import triton.language as tl

MAX_RANKS = tl.constexpr(32)  # in one node
MAX_PROGRAMS = tl.constexpr(512)  # in one of our own kernels
MAX_SPLIT_TILES = tl.constexpr(1024)  # in a GEMM that splits K
MAX_BARRIER_PROGRAMS = tl.constexpr(16384)  # in a kernel that calls `barrier`

# The table that `peers` points to. It lies in the rank's own device memory on either link.
RANK = tl.constexpr(0)
SIZE = tl.constexpr(1)
HAS_ATOMICS = tl.constexpr(2)
TIMEOUT_NS = tl.constexpr(3)
HEADER = tl.constexpr(4)  # address of this rank's heap, which starts with the header
ABORT_FLAG = tl.constexpr(5)  # address of a word in host memory, shared by all ranks: nonzero after any fault
REPORT = tl.constexpr(6)  # address of this rank's report, in host memory
TRACE_END = tl.constexpr(7)  # address just past the span buffer
FIRST_RANK = tl.constexpr(8)  # of this node, in a world that spans several
WORLD_SIZE = tl.constexpr(9)  # of that world
EPOCH = tl.constexpr(16)
FAULTED = tl.constexpr(17)  # nonzero once a program of this rank has given up
LAUNCH_COUNT = tl.constexpr(18)  # of the kernel that `world.launch` launched last
SEQUENCE = tl.constexpr(32)  # its upper bits number the calls of our operations
FINISHED = tl.constexpr(40)  # counts likewise, as the calls end
SPANS = tl.constexpr(48)  # the next span's place, from the buffer's end: it fits while negative
PROGRESS = tl.constexpr(64)  # [program]: a producer kernel's progress, for a consumer on this rank
WAVES = PROGRESS + MAX_PROGRAMS  # [program]: the wave of tiles that a GEMM's program is in
SPLITS_DONE = WAVES + MAX_PROGRAMS  # [tile]: counts its parts along K as they become ready
BARRIERS_PASSED = SPLITS_DONE + MAX_SPLIT_TILES  # [program]
DISTANCES = BARRIERS_PASSED + MAX_BARRIER_PROGRAMS  # [peer]: from our heap to the peer's

HEAP_ALIGNMENT = tl.constexpr(256)  # in bytes; also the unit of DISTANCES
OFFSET_UNIT = tl.constexpr(16)  # in bytes, of a tensor's place on the heap, which travels in 31 bits
SEQUENCE_BITS = tl.constexpr(24)  # one call adds 2**SEQUENCE_BITS to SEQUENCE

# The header, at the start of every heap. Each word has one writer: the rank that indexes it.
HANDSHAKE_WORDS = tl.constexpr(4)
HANDSHAKES = tl.constexpr(0)  # [parity of the call, rank, word]
STEPS = HANDSHAKES + 2 * MAX_RANKS * HANDSHAKE_WORDS  # [program, rank]
BARRIER_FLAGS = STEPS + MAX_PROGRAMS * MAX_RANKS  # [program, rank], with as many ranks as the world has

# A rank's report.
FAULT = tl.constexpr(0)  # one of the codes below; written last
PROGRAM = tl.constexpr(1)
FLAG = tl.constexpr(2)  # bytes from the start of the heap, or the peer that the fault is about
WANTED = tl.constexpr(3)
SEEN = tl.constexpr(4)
BEGUN = tl.constexpr(5)  # two words: the launches and the calls begun, as of the last long wait
GATE = tl.constexpr(7)  # the host raises it to release a held stream
REPORT_WORDS = tl.constexpr(16)

TIMED_OUT = tl.constexpr(1)
MISMATCH = tl.constexpr(2)
NEEDS_ATOMICS = tl.constexpr(3)
GRID_TOO_LARGE = tl.constexpr(4)
OTHER_NODE = tl.constexpr(5)
NO_EPOCH = tl.constexpr(6)
CONCURRENT_CALLS = tl.constexpr(7)
NO_SUCH_EXPERT = tl.constexpr(8)
TOO_MANY_TOKENS = tl.constexpr(9)
SIZES_DIFFER = tl.constexpr(10)
NODES_DIFFER = tl.constexpr(11)

# A span: start, end, program and kind, tile, and two words of name.
SPAN_WORDS = tl.constexpr(6)
