"""The steps by name, in the order in which they run, and what to do when each fails."""

from functools import partial

from tilewire.selftest import algorithms, order, progress, setting, speed
from tilewire.selftest.step import Step

_REPORT = "Report it, with the file from --output_file."
_TRY_HOST = f'Do not use this link: try --link host, and then pass link="host". {_REPORT}'
_TUNE = "Measure your own calls with tw.tune, and auto will take the fastest."
_USE_THEIRS = "Tune your calls with tw.tune, and keep the other library for those that still lose."

STEPS = {
    "setting": Step(
        setting.setting,
        "Check the GPU driver, and that GLOO_SOCKET_IFNAME names a working network.",
        makes_worlds=True,
    ),
    "pinned-memory": Step(
        setting.pinned_memory,
        f"Kernels cannot report faults here, so use only cpu mode. {_REPORT}",
        needs_gpu=True,
    ),
    "device-link": Step(
        partial(setting.start_up, "device"),
        'Make all GPUs visible to every rank (on AMD, with one TMPDIR), or pass link="host".',
        makes_worlds=True,
    ),
    "host-link": Step(
        partial(setting.start_up, "host"),
        'Raise the limit on locked memory (ulimit -l), or keep to link="device".',
        makes_worlds=True,
    ),
    "subgroup": Step(setting.subgroup, "Make the larger world first.", makes_worlds=True),
    "order": Step(order.order, _TRY_HOST, time_limits=2, runs_for_a_time=True),
    "algorithms": Step(algorithms.algorithms, f"Do not use that algorithm. {_REPORT}", time_limits=8),
    "late-rank": Step(progress.late_rank, _TRY_HOST),
    "two-worlds": Step(
        progress.two_worlds, "Keep the calls of all worlds on one stream.", makes_worlds=True, time_limits=2
    ),
    "beside-nccl": Step(
        progress.beside_nccl,
        "Wait for NCCL's work before calling an operation.",
        makes_worlds=True,
        needs_gpu=True,
        needs_processes=True,
        time_limits=2,
    ),
    "one-connection": Step(
        algorithms.with_side_streams,
        "Leave CUDA_DEVICE_MAX_CONNECTIONS unset.",
        needs_gpu=True,
        needs_processes=True,
        time_limits=4,
        variables={"CUDA_DEVICE_MAX_CONNECTIONS": "1"},
    ),
    "killed-rank": Step(
        progress.killed_rank,
        "Let the ranks see each other's /proc, and give worlds a short timeout.",
        makes_worlds=True,
    ),
    "rates": Step(speed.rates, _TRY_HOST, needs_gpu=True, time_limits=2),
    "gemm": Step(
        speed.gemm, f'Keep to algorithm="auto" or "unfused". {_TUNE}', needs_gpu=True, time_limits=2
    ),
    "auto": Step(speed.auto, _TUNE, needs_gpu=True, time_limits=8),
    "over-nccl": Step(speed.over_nccl, _USE_THEIRS, needs_gpu=True, needs_processes=True, time_limits=4),
    "over-torch": Step(speed.over_torch, _USE_THEIRS, needs_gpu=True, needs_processes=True, time_limits=4),
}
