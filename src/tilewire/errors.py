"""The exception types. Bad arguments raise `ValueError` or `TypeError` instead."""


class TilewireError(RuntimeError):
    """The base of every fault that tilewire reports."""


class WaitTimeout(TilewireError):
    """A signal or a rank did not arrive within the world's `timeout`."""


class RankFailure(TilewireError):
    """Another rank raised, exited early or was killed."""


class MismatchError(TilewireError):
    """Ranks disagree about an allocation or an operation."""


class RaceError(TilewireError):
    """The race checker found a race, a deadlock or a stray remote access."""


class HeapExhausted(TilewireError):
    """The symmetric heap has no room for an allocation."""
