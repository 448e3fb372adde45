"""Finds the moment when no rank can go on.

A rank is stuck when it has looked at everything that its programs wait for, found no change, and no rank
has taken a turn since just before it looked. If every rank is stuck at the same count of turns, or is at a
meeting that a stuck rank has yet to come to, nobody will ever write again.
"""

from collections.abc import Callable

from tilewire.interpreter._checker._shadow import Shadow


class Deadlocks:
    def __init__(self, shadow: Shadow, rank: int) -> None:
        seats, self._rank = shadow.seats, rank
        self._turns, self._stuck_at = seats["turns"], seats["stuck_at"]
        self._meetings, self._waits = seats["meetings"], seats["waits"]
        self._looked_at = self._described_at = -1

    def took_turn(self) -> None:
        """Call after doing anything that could wake a program, and before the next `idle` or `meet`."""
        self._turns[self._rank] += 1

    def meet(self) -> None:
        self.took_turn()
        self._meetings[self._rank] += 1

    def idle(self, describe_waits: Callable[[], str]) -> str | None:
        """Call after each look that found nothing to run. Returns who waits for what, if all are stuck."""
        # Read in this order, the turns count all that a rank did before it came to its meeting.
        meetings = self._meetings.tolist()
        turns, before_the_look = int(self._turns.sum()), self._looked_at
        self._looked_at = turns
        if turns != before_the_look:
            return None
        if self._described_at != self._turns[self._rank]:
            self._described_at = int(self._turns[self._rank])
            self._waits[self._rank] = describe_waits().encode()
        self._stuck_at[self._rank] = turns

        lines = []
        for rank, stuck_at in enumerate(self._stuck_at.tolist()):
            if meetings[rank] > meetings[self._rank]:
                lines.append(f"  rank {rank} waits on the host for the others, in a barrier or at its end")
            elif stuck_at == turns:
                lines.append(self._waits[rank].decode(errors="replace"))
            else:
                return None
        return "\n".join(lines)
