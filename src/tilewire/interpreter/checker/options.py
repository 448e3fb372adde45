"""The race checker's options."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Check:
    """How the race checker runs. `check=True` means `Check()`.

    Attributes:
        seed: shuffles the order in which programs run; None keeps the order of the grid.
        resident_programs: how many programs a rank can hold at once, as on a GPU; None holds them all.
        remote_atomics: False checks kernels for a link without atomics, as `link="host"` does.
    """

    seed: int | None = None
    resident_programs: int | None = None
    remote_atomics: bool = True

    def __post_init__(self) -> None:
        for name, value in ("seed", self.seed), ("resident_programs", self.resident_programs):
            if value is not None and type(value) is not int:
                raise TypeError(f"{name} must be an integer or None, not {value!r}")
        if self.resident_programs is not None and self.resident_programs < 1:
            raise ValueError(f"resident_programs must be at least 1, not {self.resident_programs}")
        if not isinstance(self.remote_atomics, bool):
            raise TypeError(f"remote_atomics must be True or False, not {self.remote_atomics!r}")
