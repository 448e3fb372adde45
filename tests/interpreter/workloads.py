"""Calls of every shipped algorithm, sized to go through every step of its protocol."""

import dataclasses

import torch

import tilewire as tw
from tests.support import ALGORITHMS, GEMM_OPERATIONS

# The smallest workspace, so that small inputs take more rounds than there are slots.
SMALL_WORLD = {"workspace_size": 1 << 16}
EVERY_ALGORITHM = [(operation, algorithm) for operation in ALGORITHMS for algorithm in ALGORITHMS[operation]]

# Seven tiles for two programs, so that the last tile is split between them.
_TILES = tw.Config(block_m=32, block_n=32, block_k=32, group_m=1, gemm_sms=2)


class Workload:
    """Constructing it is collective. Calling it never waits for the other hosts."""

    def __init__(self, world, operation, algorithm, symmetric, num_stages=None):
        config = dataclasses.replace(_TILES, num_stages=num_stages)
        self._world, self._operation = world, operation
        rows, size = 96 // world.size * world.size, world.size
        shape, out_shape, self._others = (rows, 96), (rows, 96), ()
        if operation in GEMM_OPERATIONS:
            rows = 222 if operation in ("matmul_all_reduce", "matmul_all_gather") else 96 * size
            shape, out_shape, self._others = (rows, 32), (rows, 32), (torch.ones(32, 32),)
        if operation == "all_gather_matmul":
            shape = (rows // size, 32)
            config = dataclasses.replace(config, gemm_sms=4)  # its tiles come in pairs
        elif operation == "all_gather":
            shape = (rows // size, 96)
        elif operation == "matmul_all_gather":
            out_shape = (rows, 32 * size)
        elif operation.endswith("reduce_scatter"):
            out_shape = (rows // size, out_shape[1])
        elif operation == "all_reduce_rms_norm":
            shape, self._others = (12, 768), (torch.ones(12, 768), torch.ones(768))
        elif operation == "merge_attention":
            self._others = (torch.ones(rows),)
        empty = world.empty if symmetric else torch.empty
        self._x, self._out = empty(shape), empty(out_shape)
        self._options = {"algorithm": algorithm, "config": config}
        if operation != "all_reduce_rms_norm":
            self._options["out"] = self._out

    def __call__(self):
        """One call. Around it, the host uses all that a finished call promises to have let go of."""
        self._x.fill_(self._world.rank)
        self._out.fill_(-1)
        getattr(tw, self._operation)(self._x, *self._others, self._world, **self._options)
        self._x.zero_()
        self._out.zero_()

    def take_over_the_workspace(self):
        """As the next call may: a finished call leaves every rank's workspace free."""
        launcher = self._world._launcher
        for peer in range(launcher.size if launcher.rank == 0 else 0):
            launcher.on_peer(launcher.workspace(torch.uint8), peer).zero_()


class Experts(Workload):
    """Routing, dispatch and combine, with more rounds than slots. Every rank sends to every other."""

    def __init__(self, world, num_stages=None):
        self._world, self._config = world, tw.Config(num_stages=num_stages)
        self._x, self._ids = torch.empty(20, 256), torch.empty(20, 2, dtype=torch.int64)
        self._many_ids = torch.arange(500).view(10, 50) % world.size

    def __call__(self):
        world, how = self._world, {"experts": self._world.size, "config": self._config}
        tw.dispatch(torch.ones(10, 1), self._many_ids, world, max_tokens=10, **how)
        self.take_over_the_workspace()
        self._x.fill_(world.rank)
        self._ids.copy_(torch.arange(40).view(20, 2) % world.size)
        rows, route = tw.dispatch(self._x, self._ids, world, max_tokens=20, **how)
        self._x.zero_()
        tw.combine(rows, torch.ones(20, 2), route, world, out=self._x, config=self._config)
