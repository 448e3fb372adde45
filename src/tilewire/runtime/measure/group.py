"""What measuring needs of a world."""

from typing import Any, Protocol, TypeVar

import torch

from tilewire.runtime.launch.launcher import Launcher

_T = TypeVar("_T")


class Group(Protocol):
    """A `World`, as the modules below it see one."""

    rank: int
    size: int
    mode: str
    link: str
    device: torch.device
    _launcher: Launcher

    def _exchange(self, topic: str, value: _T) -> list[_T]: ...

    def _sync_and_gather(self, topic: str, value: _T, timeout: float | None = None) -> list[_T]: ...

    def _launch_uncounted(self, kernel: Any, *args: Any) -> None: ...
