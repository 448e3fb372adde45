"""What the fork server imports, once for all ranks. No other process imports this module."""

import gc
import os

import numpy as np
import torch

from tilewire.runtime.bootstrap.worker import HARDWARE_QUEUES

_SERVER = os.getpid()


def _start_rank() -> None:
    """Seed it as a new process would be, and before it imports the script, which may choose seeds."""
    if os.getppid() == _SERVER:  # a rank's own children keep the meaning of a fork
        torch.default_generator.seed()
        np.random.seed()
        os.environ.setdefault(*HARDWARE_QUEUES)  # the script may start CUDA as it is imported
        gc.freeze()  # so that the rank's collector never visits, and thereby copies, what it inherited


os.register_at_fork(after_in_child=_start_rank)
