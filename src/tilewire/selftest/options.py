"""What a self-test is asked to do."""

from dataclasses import dataclass
from typing import Any

import torch

from tilewire._launchers import launched_as_rank
from tilewire.runtime import make_settings, whole_number

# Faults that prove that the test can fail, with the step that must find each.
PLANTS = {"early-signal": "order", "wrong-sum": "algorithms", "hang": "late-rank"}


@dataclass(frozen=True)
class Options:
    ranks: int
    mode: str
    link: str
    order_seconds: float
    time_limit: float
    plant: str | None = None

    @property
    def heap_size(self) -> int:
        return 4 << 20 if self.mode == "cpu" else 256 << 20

    @property
    def for_worlds(self) -> dict[str, Any]:
        """No step has a new token count in the middle of its work."""
        return {"mode": self.mode, "link": self.link, "heap_size": self.heap_size, "compile_ahead": False}


def settle(
    ranks: int | None, mode: str, link: str, order_seconds: float, time_limit: float, plant: str | None
) -> Options:
    """With the mode and the number of ranks decided."""
    mode = make_settings(mode, link).mode
    if process := launched_as_rank():
        if ranks not in (None, process.size):
            raise ValueError(f"-r {ranks} differs from the launcher's {process.size} ranks; leave -r out")
        if mode == "split":
            raise ValueError(
                "--mode split divides one GPU among ranks that we start; run it without a launcher"
            )
        ranks = process.size
    elif ranks is None:
        ranks = max(2, torch.cuda.device_count()) if mode == "gpu" else 3 if mode == "cpu" else 4
    return Options(
        whole_number("the number of ranks", ranks, 2), mode, link, order_seconds, time_limit, plant
    )
