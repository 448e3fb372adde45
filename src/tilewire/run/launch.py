"""Chooses what to stand in for, and starts the script."""

import os
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tilewire.run.options import Options
from tilewire.run.processes import run_processes

_PROJECT_MARKS = ("pyproject.toml", "setup.py", ".git", "examples")


def run_script(
    script: Path,
    arguments: Sequence[str],
    *,
    ranks: int | None,
    mode: str,
    check: bool,
    announce: Callable[[str], object],
) -> int:
    """Run `script` once, or once for each of `ranks`, and return its exit status."""
    if not script.is_file():
        raise FileNotFoundError(f"there is no script {str(script)!r}")
    if check and mode not in ("auto", "cpu"):
        raise ValueError(f"the race checker runs on a CPU only; got --check with --mode {mode}")
    if ranks and mode == "split":
        raise ValueError("-r starts processes, and the ranks of --mode split are threads; use --mode gpu")
    on_cpu, stand_ins = (True, "") if check or mode == "cpu" else _look_at_gpus(mode, ranks)
    if on_cpu:
        mode, stand_ins = "cpu", "CUDA devices, streams, events and NCCL on the CPU"
    announce(f"standing in for Iris, and for {stand_ins}{', with the race checker' if check else ''}")

    project = next(
        (p for p in script.resolve().parents if any((p / m).exists() for m in _PROJECT_MARKS)), None
    )
    with tempfile.TemporaryDirectory(prefix="tilewire-run-") as folder:
        options = Options(on_cpu, check, str(project) if project else None, folder)
        common = dict(os.environ) | options.to_environment() | _settings(mode, check)
        environments = [common | own for own in _as_torchrun(ranks)] if ranks else [common]
        return run_processes([sys.executable, "--", str(script), *arguments], environments)


def _look_at_gpus(mode: str, ranks: int | None) -> tuple[bool, str]:
    """Whether there are none, and otherwise what they lack."""
    import torch  # it takes seconds, which a run on the CPU need not spend here

    cards = torch.cuda.device_count()
    if not cards and mode != "auto":
        raise ValueError(
            f"--mode {mode} needs a GPU, and torch {torch.__version__} sees none; use --mode cpu"
        )
    lacking = [] if torch.version.hip else ["AMD's launch options and cache modifiers (they are dropped)"]
    if not ranks or ranks > cards:
        lacking.append(f"any GPU beyond the {cards} here (ranks then share them, with gloo for NCCL)")
    return not cards, " and ".join(lacking) or "nothing else"


def _settings(mode: str, check: bool) -> dict[str, str]:
    path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(path)}
    if mode != "auto":
        settings["TILEWIRE_RUN_MODE"] = mode
    if mode == "cpu":
        settings |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    if check:
        settings["TILEWIRE_CHECK"] = "1"
    return settings


def _as_torchrun(ranks: int) -> list[dict[str, str]]:
    """Each rank's variables. Rank 0 serves the store, so a script may also meet at an address of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "PYTHONUNBUFFERED": "1",
    }
    if ranks > 1:
        common["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return [common | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(ranks)]
