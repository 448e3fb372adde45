"""The one object that tunes an operation."""

from dataclasses import dataclass, fields

from tilewire.runtime import whole_number


@dataclass(frozen=True)
class Config:
    """Overrides of an operation's launch. Every field is optional, and all ranks must give the same.

    Attributes:
        block_m, block_n, block_k: the GEMM's tile; powers of two from 16 to 256.
        group_m: rows of tiles that are multiplied together, and then handed to the communication.
        num_stages, num_warps: Triton's options for the GEMM.
        gemm_sms, comm_sms: the number of programs that multiply, and that communicate. A number that could
            deadlock is lowered, with a warning.
    """

    block_m: int | None = None
    block_n: int | None = None
    block_k: int | None = None
    group_m: int | None = None
    num_stages: int | None = None
    num_warps: int | None = None
    gemm_sms: int | None = None
    comm_sms: int | None = None

    def __post_init__(self) -> None:
        limits = {"block_m": (16, 256), "block_n": (16, 256), "block_k": (16, 256), "num_warps": (1, 16)}
        for name, value in self._given().items():
            whole_number(name, value, *limits.get(name, (1, None)))
            if name in limits and value & (value - 1):
                raise ValueError(f"{name} must be a power of two; got {value}")

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value}' for name, value in self._given().items())})"

    def _given(self) -> dict[str, int]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}
