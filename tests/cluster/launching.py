"""Runs functions under real torchrun agents on loopback, and brings back what each rank saw.

Starting the processes takes longer than anything they do, so one job runs many scenarios in turn. A
scenario is called on every rank as `scenario(init)`, where `init` is `tw.init` with the tests' options.
"""

import functools
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
LONGEST_JOB_SECONDS = 280


@dataclass
class Outcome:
    value: Any = None
    error: BaseException | None = None
    trace: str = ""
    ended: float = 0.0


@dataclass
class Job:
    folder: Path
    exit_codes: list[int]  # of the agents
    output: str

    def outcomes(self, scenario, ranks):
        paths = [self.folder / f"{scenario.__name__}.{rank}" for rank in ranks]
        assert all(path.exists() for path in paths), f"{scenario.__name__} did not end:\n{self.output}"
        return [pickle.loads(path.read_bytes()) for path in paths]

    def values(self, scenario, ranks=range(4)):
        outcomes = self.outcomes(scenario, ranks)
        assert not any(outcome.error for outcome in outcomes), "\n".join(o.trace for o in outcomes)
        return [outcome.value for outcome in outcomes]

    def errors(self, scenario, ranks=range(4)):
        """Each rank's, as "Type: message"."""
        return [f"{type(o.error).__name__}: {o.error}" for o in self.outcomes(scenario, ranks)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(scenarios, mode, folder, *, nodes, ranks_per_node):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"]
    launcher += [
        f"--nproc-per-node={ranks_per_node}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    program = ["-m", __name__, "cpu" if mode == "cpu" else "gpu", str(folder)]
    program += [f"{scenario.__module__}:{scenario.__name__}" for scenario in scenarios]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    log = folder / "output"
    with log.open("a") as output:
        agents = [
            subprocess.Popen(
                [*launcher, "--local-addr=127.0.0.1", f"--node-rank={node}", *program],
                env=os.environ | loopback | {"OMP_NUM_THREADS": "1"},
                cwd=ROOT,
                stdout=output,
                stderr=output,
            )
            for node in range(nodes)
        ]
    deadline = time.monotonic() + LONGEST_JOB_SECONDS
    while any(agent.poll() is None for agent in agents) and time.monotonic() < deadline:
        time.sleep(0.1)
    for agent in agents:
        agent.terminate()
    return Job(folder, [agent.wait() for agent in agents], log.read_text())


def die(folder):
    """End this rank without warning, and leave the time of its death."""
    (folder / "death").write_text(str(time.time()))
    os.kill(os.getpid(), signal.SIGKILL)


def job_folder():
    return Path(sys.argv[2])


def main(mode, folder, *scenarios):
    import tilewire as tw
    from tests.cluster.launching import Outcome  # as the tests will unpickle it
    from tests.conftest import TEST_WORLD

    rank = os.environ["RANK"]
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL lets ranks share a card only if they seem far apart
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a rank must learn of a death by itself, not from torchrun
    signal.alarm(LONGEST_JOB_SECONDS)
    for scenario in scenarios:
        module, name = scenario.split(":")
        try:
            outcome = Outcome(
                getattr(importlib.import_module(module), name)(
                    functools.partial(tw.init, mode=mode, **TEST_WORLD)
                )
            )
        except Exception as error:
            outcome = Outcome(error=error, trace=traceback.format_exc())
        outcome.ended = time.time()
        Path(folder, f"{name}.{rank}").write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
