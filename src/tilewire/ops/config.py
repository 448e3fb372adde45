"""What a user may fix about an operation's launch, and the same with nothing left open."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from tilewire.runtime import whole_number

_POWERS_OF_TWO = {"block_m": (16, 256), "block_n": (16, 256), "block_k": (16, 256), "num_warps": (1, 16)}


@dataclass(frozen=True)
class Config:
    """Overrides of an operation's launch. Every field is optional, and all ranks must give the same.

    Attributes:
        block_m, block_n, block_k: the GEMM's tile; powers of two from 16 to 256.
        group_m: rows of tiles that are multiplied together, and then handed to the communication.
        num_stages, num_warps: Triton's options for the GEMM.
        gemm_sms, comm_sms: the number of programs that multiply, and that communicate. A number that could
            deadlock is lowered, with a warning.
        split_k: the most programs that share one tile, each with a part of K. Their sums are added in a
            fixed order.
        batch_invariant: if true, a row of the result has the same bits whichever other rows are in the call.
            K is then never split, and the vendor's GEMM is never used.
    """

    block_m: int | None = None
    block_n: int | None = None
    block_k: int | None = None
    group_m: int | None = None
    num_stages: int | None = None
    num_warps: int | None = None
    gemm_sms: int | None = None
    comm_sms: int | None = None
    split_k: int | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.batch_invariant, bool):
            raise TypeError(f"batch_invariant must be True or False; got {self.batch_invariant!r}")
        for name, value in given_fields(self).items():
            if name != "batch_invariant":
                whole_number(name, value, *_POWERS_OF_TWO.get(name, (1, None)))
            if name in _POWERS_OF_TWO and value & (value - 1):
                raise ValueError(f"{name} must be a power of two; got {value}")
        if self.batch_invariant and self.split_k not in (None, 1):
            raise ValueError(f"batch_invariant=True never splits K; leave out split_k={self.split_k}")

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value}' for name, value in given_fields(self).items())})"


FIELDS = tuple(field.name for field in fields(Config))


def given_fields(config: Config) -> dict[str, Any]:
    values = {field: getattr(config, field.name) for field in fields(config)}
    return {field.name: value for field, value in values.items() if value is not field.default}


def require_config(caller: str, config: object) -> None:
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"{caller}: config must be a tw.Config; got {config!r}")


def config_as_list(config: Config | None) -> list[int] | None:
    """A torch operator takes no objects."""
    return None if config is None else [int(getattr(config, name) or 0) for name in FIELDS]


def config_from_list(values: list[int] | None) -> Config | None:
    if not values:
        return None
    given: dict[str, Any] = {name: value for name, value in zip(FIELDS, values, strict=False) if value}
    return Config(**given | {"batch_invariant": "batch_invariant" in given})


class KernelConfig(NamedTuple):
    """A `Config` with every field settled."""

    block_m: int
    block_n: int
    block_k: int
    split_k: int
    group_m: int
    num_stages: int
    num_warps: int
    gemm_sms: int
    comm_sms: int
