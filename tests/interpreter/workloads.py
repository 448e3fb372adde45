"""Calls of every shipped algorithm, sized to go through every step of its protocol."""

import dataclasses
from functools import partial

import torch

import tilewire as tw
from tests.support import ALGORITHMS, GEMM_OPERATIONS
from tilewire.ops.core.eager import run
from tilewire.ops.experts import combine, dispatch, fused, route, tokens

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
    """One of the `STAGES` of expert parallelism, in which every rank sends to every other."""

    STAGES = (
        *(
            f"{stage} {algorithm}"
            for stage in ("route", "dispatch", "combine")
            for algorithm in dispatch.OP.algorithms
        ),
        "dispatch overlapped",
        "combine overlapped",
    )

    def __init__(self, world, stage, num_stages=None):
        self._world, x, (stage, algorithm) = world, torch.ones(20, 256), stage.split()
        how = {"algorithm": algorithm, "config": tw.Config(num_stages=num_stages, block_n=64, block_k=128)}
        few, many = (torch.arange(20 * top_k).view(20, top_k) % world.size for top_k in (2, 25))
        routed = tokens.find_route(few, world, world.size, 20, 16, False, None)
        rows, weights, weight = torch.ones(routed.rows, 256), torch.ones(20, 2), torch.ones(1, 256, 256)
        world.barrier()
        if algorithm == "overlapped":
            op, inputs, options = {
                "dispatch": (
                    fused.DISPATCH_GEMM,
                    (x, weight[:, :64], None, *routed[:4], None, None),
                    (routed.rows, 1, 16, None, x.dtype),
                ),
                "combine": (
                    fused.GEMM_COMBINE,
                    (rows, weight, None, weights, *routed[:4], None, None),
                    (16, x.dtype),
                ),
            }[stage]
        else:
            op, inputs, options = {
                "route": (route.OP, (many,), (world.size, 20, 1, False, 0, 1)),
                "dispatch": (dispatch.OP, (x, *routed[:4]), (routed.rows, 0)),
                "combine": (combine.OP, (rows, weights, *routed[:4]), ()),
            }[stage]
        self._call = lambda: run(op, world, inputs, options, **how)

    def __call__(self):
        self._call()


class SplitK(Workload):
    def __init__(self, world, *case, num_stages=None):
        super().__init__(world, "matmul_all_reduce", "two_shot", False)
        self._options["config"] = dataclasses.replace(_TILES, block_k=16, split_k=2, num_stages=num_stages)


class Compressed(Workload):
    CASES = (("all_reduce", "compressed"), ("reduce_scatter", "compressed"))

    def __init__(self, world, operation, _, num_stages=None):
        self._world, self._x = world, torch.ones(16 * world.size, 1024)
        self._call = partial(
            getattr(tw, operation), compress=torch.float8_e4m3fn, config=tw.Config(num_stages=num_stages)
        )

    def __call__(self):
        self._call(self._x, self._world)


class Halves(Workload):
    """The last tile is halved, and its rows arrive in later rounds than those of the first wave."""

    def __init__(self, world, num_stages=None):
        config = dataclasses.replace(_TILES, block_m=64, gemm_sms=3, comm_sms=1, num_stages=num_stages)
        self._world, self._operation, self._others = world, "all_gather_matmul", (torch.ones(64, 32),)
        self._x, self._out = torch.empty(128, 64), torch.empty(128 * world.size, 32)
        self._options = {"algorithm": "overlapped", "config": config, "out": self._out}


def make_workload(world, *case, **options):
    if case == ("halves",):
        return Halves(world, **options)
    if case == ("split_k",):
        return SplitK(world, **options)
    if case in Compressed.CASES:
        return Compressed(world, *case, **options)
    return (Experts if case[0] in Experts.STAGES else Workload)(world, *case, **options)
