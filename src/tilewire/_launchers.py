"""What torchrun, Open MPI or Slurm tells a process about its job. Importing this does not load torch."""

import os
import re
import zlib
from typing import NamedTuple

TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 32768)  # below those that Linux gives to outgoing connections


class Launched(NamedTuple):
    """One process of a job. The job's ranks meet at `host` and `port`."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    host: str | None  # Open MPI does not say where rank 0 is
    port: int


def launched() -> Launched | None:
    """The innermost launcher counts: srun may have started mpirun's daemons, and either of them torchrun."""
    env = os.environ
    if all(name in env for name in TORCHRUN_VARIABLES):
        return _read("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", None, "")
    if "OMPI_COMM_WORLD_SIZE" in env:
        one_node = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == env["OMPI_COMM_WORLD_SIZE"]
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
        rank, size, local_rank = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK"))
        return _read("mpirun", rank, size, local_rank, _LOOPBACK if one_node else None, job)
    if "SLURM_STEP_NUM_TASKS" in env:  # a batch script has SLURM_PROCID and SLURM_NTASKS too, but is no step
        one_node = env.get("SLURM_STEP_NUM_NODES") == "1"
        host = _LOOPBACK if one_node else _first_host(env.get("SLURM_STEP_NODELIST", ""))
        job = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
        return _read("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", host, job)
    return None


def launched_as_rank() -> Launched | None:
    """For a command that can start ranks itself, as it does when it is the only task of srun or mpirun."""
    process = launched()
    return process if process and (process.size > 1 or process.launcher == "torchrun") else None


def _read(launcher: str, rank: str, size: str, local_rank: str, host: str | None, job: str) -> Launched:
    env = os.environ
    port = _number("MASTER_PORT") if "MASTER_PORT" in env else _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    local = _number(local_rank) if local_rank in env else None
    return Launched(launcher, _number(rank), _number(size), local, env.get("MASTER_ADDR") or host, port)


def _number(variable: str) -> int:
    text = os.environ.get(variable)
    if text is None or not text.strip().isdecimal():
        raise ValueError(f"the environment variable {variable} must be a whole number; got {text!r}")
    return int(text)


def _first_host(nodes: str) -> str | None:
    """Of a list such as `gpu[03-05,09],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0] or None
