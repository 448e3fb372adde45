"""Puts what the checker finds into words."""

import sys
from collections.abc import Sequence

import numpy as np

from tilewire.interpreter.checker.log import Record
from tilewire.interpreter.checker.options import Check
from tilewire.interpreter.checker.shadow import Shadow
from tilewire.interpreter.core import sites
from tilewire.interpreter.core.heap import HeapMap
from tilewire.interpreter.core.modes import MODES
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.work import Waiter, Watch

_SHOWN_WAITS, _SHOWN_WATCHES = 4, 3


class Reporter:
    def __init__(self, shadow: Shadow, check: Check, heap: HeapMap) -> None:
        self._shadow, self._check, self._heap, self._rank = shadow, check, heap, heap.rank

    def race(self, address: int, old: Record, new: Record, missed: tuple[Record, Record] | None) -> str:
        """`missed` is a flag's write and a read of it that would have ordered the two, were they stronger."""
        lines = [f"race on {self._name(address)}", self._access(old), self._access(new)]
        if MODES[old.mode].scope == MODES[new.mode].scope == "sys":
            lines.append("On a link without atomics, a read-modify-write can undo another rank's store.")
        elif MODES[old.mode].sem and MODES[new.mode].sem:
            needed = "gpu" if self._rank_of(old) == self._rank else "sys"
            lines.append(f'They are atomic towards each other only if both have scope="{needed}".')
        elif missed:
            lines.append("This flag does not order them: it takes a release and an acquire, in a scope that")
            lines += ["holds both programs.", *map(self._access, missed)]
        else:
            lines.append("No signal and wait, stream, event or barrier orders the first before the second.")
        return self._with_options(lines)

    def deadlock(self, waits: str) -> str:
        return self._with_options(["deadlock: every program of every rank is waiting", waits])

    def waits(self, paused: Sequence[Waiter], unstarted: int) -> str:
        lines, frames = [], sys._current_frames()
        for waiter in paused[:_SHOWN_WAITS]:
            what = self._awaited(waiter.watches)
            site = sites.describe(sites.kernel_site(frames[waiter.thread]))
            lines.append(f"  rank {self._rank}, {waiter.program}, waits {what}{site}")
        if len(paused) > _SHOWN_WAITS:
            lines.append(f"  rank {self._rank} has {len(paused) - _SHOWN_WAITS} more programs waiting")
        if unstarted:
            lines.append(
                f"  rank {self._rank} has no room for {unstarted} more programs until one of these ends"
            )
        return "\n".join(lines)

    def _awaited(self, watches: Sequence[Watch]) -> str:
        """A hand-written loop may read more than its flags, which it most likely polls."""
        outside_table = [watch for watch in watches if not self._heap.in_table(watch.addresses.item(0))]
        likeliest = sorted(outside_table or watches, key=lambda watch: not watch.polled)
        shown = list(dict.fromkeys(map(self._watched, likeliest)))[:_SHOWN_WATCHES]
        return ", or ".join(shown) or "in a loop that reads nothing"

    def _watched(self, watch: Watch) -> str:
        now = watch.now()
        late = np.arange(now.size) if watch.wanted is None else (now - watch.wanted < 0).nonzero()[0]
        lane = late[0] if late.size else 0
        goal = "change" if watch.wanted is None else f"reach {watch.wanted[lane]}"
        more = f" (and {late.size - 1} more)" if late.size > 1 else ""
        flag = self._name(watch.addresses.item(lane))
        return f"for {flag}, which holds {now[lane]}, to {goal}{more}"

    def _name(self, address: int) -> str:
        if symmetric := self._heap.name_address(address):
            return symmetric
        for work in scheduler.queue:
            for name, tensor in work.tensors:
                storage = tensor.untyped_storage()
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    return f"byte {address - tensor.data_ptr()} of argument `{name}` of {work.name}"
        return f"address {address:#x}"

    def _rank_of(self, access: Record) -> int:
        return access.component % len(self._shadow.states)

    def _access(self, access: Record) -> str:
        rank = self._rank_of(access)
        name, newline, calls = self._shadow.site(rank, access.site).partition("\n")
        who = f"program {access.program} of launch {access.launch} of {name}" if access.launch else name
        return f"  rank {rank}, {who}, {MODES[access.mode]}{newline}{calls}"

    def _with_options(self, lines: list[str]) -> str:
        return "\n".join([*lines, f"Found with {self._check}."])
