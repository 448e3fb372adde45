"""How a heap is divided: the header, the LL protocol's buffers, the workspace, and the user's tensors."""

from dataclasses import dataclass

from tilewire.language import layout
from tilewire.runtime.settings import Settings

ALIGNMENT: int = layout.HEAP_ALIGNMENT.value
WORD_BYTES = 8
# Packets of 4 data bytes that one rank can send to another in one low-latency call.
PACKETS_PER_PEER = 1 << 16


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


@dataclass(frozen=True)
class Regions:
    """Byte offsets at which each region starts. The header is at 0."""

    ranks: int
    packets: int
    workspace: int
    tensors: int
    end: int

    @classmethod
    def plan(cls, settings: Settings, ranks: int) -> "Regions":
        header_words = layout.BARRIER_FLAGS.value + layout.MAX_BARRIER_PROGRAMS.value * ranks
        packets = aligned(header_words * WORD_BYTES)
        workspace = packets + 2 * ranks * PACKETS_PER_PEER * WORD_BYTES
        tensors = workspace + aligned(settings.workspace_size)
        return cls(ranks, packets, workspace, tensors, tensors + aligned(settings.heap_size))

    @property
    def heap_size(self) -> int:
        return self.end - self.tensors

    @property
    def workspace_size(self) -> int:
        return self.tensors - self.workspace

    def name_own_flag(self, offset: int) -> str:
        """What it means to wait on a flag that is not in the user's tensors."""
        word = offset // WORD_BYTES
        if not 0 <= offset < self.workspace:
            return "a flag outside the symmetric heap"
        if offset >= self.packets:
            sender = (offset - self.packets) // (PACKETS_PER_PEER * WORD_BYTES) % self.ranks
            return f"an operation's data from rank {sender}"
        if word >= layout.BARRIER_FLAGS.value:
            return f"tw.barrier's flag from rank {(word - layout.BARRIER_FLAGS.value) % self.ranks}"
        if word >= layout.STEPS.value:
            program, sender = divmod(word - layout.STEPS.value, layout.MAX_RANKS.value)
            return f"an operation's flag from program {program} of rank {sender}"
        return f"rank {word // layout.HANDSHAKE_WORDS.value % layout.MAX_RANKS.value} to begin the operation"
