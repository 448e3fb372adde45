"""The ways to access memory, and how two of them relate under the PTX memory model."""

import itertools
from typing import NamedTuple

import numpy as np


class Mode(NamedTuple):
    kind: str  # "load", "store" or "update", which is a read-modify-write
    sem: str = ""  # empty unless the access is atomic
    scope: str = ""

    @property
    def writes(self) -> bool:
        return self.kind != "load"

    @property
    def releases(self) -> bool:
        return self.writes and self.sem in ("release", "acq_rel")

    @property
    def releases_to_all(self) -> bool:
        return self.releases and self.scope == "sys"

    @property
    def acquires(self) -> bool:
        return self.kind != "store" and self.sem in ("acquire", "acq_rel")

    def reaches(self, same_rank: bool) -> bool:
        """Whether it is atomic towards another program, of the same rank or of another."""
        return self.scope == "sys" or (self.scope == "gpu" and same_rank)

    def __str__(self) -> str:
        verb = {"load": "reads", "store": "writes", "update": "updates"}[self.kind]
        return f'atomically (sem="{self.sem}", scope="{self.scope}") {verb}' if self.sem else verb


LOAD, STORE = Mode("load"), Mode("store")
VOLATILE_LOAD = Mode("load", "relaxed", "sys")

_ATOMICS = itertools.product(
    ("load", "store", "update"), ("relaxed", "acquire", "release", "acq_rel"), ("cta", "gpu", "sys")
)
MODES = (LOAD, STORE, *itertools.starmap(Mode, _ATOMICS))
CODES = {mode: code for code, mode in enumerate(MODES)}


def _conflict(a: Mode, b: Mode, same_rank: bool) -> bool:
    return (a.writes or b.writes) and not (a.reaches(same_rank) and b.reaches(same_rank))


def _conflict_without_atomics(a: Mode, b: Mode, same_rank: bool) -> bool:
    """Over such a link, a read-modify-write of a rank's own memory can undo a peer's store."""
    loses_a_store = not same_rank and a.writes and b.writes and "update" in (a.kind, b.kind)
    return loses_a_store or _conflict(a, b, same_rank)


def _synchronise(read: Mode, write: Mode, same_rank: bool) -> bool:
    return read.acquires and write.releases and read.reaches(same_rank) and write.reaches(same_rank)


# Each is indexed by the new access's code, the old one's, and whether they come from one rank.
CONFLICTS, CONFLICTS_WITHOUT_ATOMICS, SYNCHRONISES = (
    np.array([[[relation(new, old, same) for same in (False, True)] for old in MODES] for new in MODES])
    for relation in (_conflict, _conflict_without_atomics, _synchronise)
)
