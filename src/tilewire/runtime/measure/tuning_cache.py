"""Where `tw.tune` keeps its winners: {"format", "version", "machines": {machine: {call: winner}}}."""

import fcntl
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import triton

from tilewire._files import replace_text
from tilewire._version import __version__
from tilewire.runtime.launch.launcher import Launcher

_HEADER = {"format": "tuning-cache", "version": 1}


def cache_path() -> Path:
    """The version is in the name, so that releases with different formats never rewrite each other's."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tilewire"
    return Path(os.environ.get("TILEWIRE_CACHE_DIR") or home) / f"tuning-v{_HEADER['version']}.json"


def _machine(launcher: Launcher) -> str:
    """Cards of one kind may have NVLink or only PCIe between them, even within one machine."""
    over_pcie = (launcher.mode, launcher.link) == ("gpu", "device") and launcher.speeds.is_slow
    return (
        f"{launcher.size} x {launcher.hardware.name} with {launcher.hardware.sms} SMs, mode={launcher.mode}, "
        f"link={launcher.link}{' over PCIe' * over_pcie}, tilewire {__version__}, "
        f"torch {torch.__version__}, triton {triton.__version__}"
    )


def _read(path: Path) -> dict[str, dict[str, Any]] | None:
    """None if the file is damaged."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or any(content.get(key) != value for key, value in _HEADER.items()):
            raise ValueError(f"it does not start as {_HEADER}")
        machines = content.get("machines")
        if not isinstance(machines, dict) or not all(isinstance(calls, dict) for calls in machines.values()):
            raise ValueError("it has no table of machines")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        warnings.warn(f"ignoring the damaged tuning cache {path}: {error}", stacklevel=2)
        return None
    return machines


def load_winners(launcher: Launcher) -> dict[str, Any]:
    return (_read(cache_path()) or {}).get(_machine(launcher), {})


def save_winner(launcher: Launcher, call: str, winner: dict[str, Any]) -> None:
    path = cache_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other jobs may be tuning too
        machines = _read(path)
        if machines is None:
            path.replace(path.with_suffix(".damaged"))
            machines = {}
        machines.setdefault(_machine(launcher), {})[call] = winner
        replace_text(path, json.dumps({**_HEADER, "machines": machines}, indent=1))
