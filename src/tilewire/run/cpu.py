"""The stand-ins on a CPU: Triton's launches, and with them `torch.cuda`, GPU tensors and NCCL."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tilewire import interpreter, iris
from tilewire.run import cpu_cuda, cpu_nccl, cpu_tensors
from tilewire.run.options import Options
from tilewire.run.patching import script_is_asking, wrap
from tilewire.runtime import INTERPRETER, World


def install(options: Options) -> None:
    cpu_tensors.install()
    cpu_cuda.install()
    cpu_nccl.install(Path(options.folder))
    _stand_in_for_triton()
    _stand_in_for_iris()
    World.device = property(  # type: ignore[assignment]
        lambda world: cpu_cuda.current_gpu() if script_is_asking() else vars(world)["device"],
        lambda world, device: vars(world).update(device=device),
    )
    if options.check:
        interpreter.check_outside_worlds(interpreter.Check())


def _stand_in_for_triton() -> None:
    interpreter.activate()
    wrap(JITFunction, "run", _launch)
    major, minor = cpu_cuda.CAPABILITY
    properties = {
        "multiprocessor_count": cpu_cuda.SMS,
        "max_shared_mem": INTERPRETER.shared_memory,
        "max_num_regs": 1 << 16,
        "warpSize": 32,
    }
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
        get_current_device=cpu_cuda.current_device,
        get_active_torch_device=cpu_cuda.current_gpu,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
        get_benchmarker=lambda: _do_bench,
    )
    triton.runtime.driver.set_active(driver)
    triton.testing.do_bench = _do_bench


def _launch(launch: Callable[..., None], kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
    """Programs read figures from a launch's compiled kernel. Here nothing is compiled."""
    launch(kernel, *args, **kwargs)
    metadata = SimpleNamespace(name=kernel.__name__, shared=0, num_warps=kwargs.get("num_warps", 4))
    return SimpleNamespace(
        name=kernel.__name__, n_regs=0, n_spills=0, asm=defaultdict(str), metadata=metadata
    )


def _do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Any = None,
    quantiles: list[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Triton's repeats for a time, so ranks would make different numbers of calls."""
    return iris.do_bench(fn, n_warmup=0, n_repeat=3, quantiles=quantiles, return_mode=return_mode)


def _stand_in_for_iris() -> None:
    """Iris's answers about the devices must be those of `torch.cuda`, as programs mix the two."""

    def start(init: Callable[..., None], ctx: iris.Iris, *args: Any, **kwargs: Any) -> None:
        init(ctx, *args, **kwargs)
        ctx.gpu_id = ctx.cur_rank
        ctx.device = f"cuda:{ctx.gpu_id}"
        cpu_cuda.set_device(ctx.gpu_id)

    def set_device(check: Callable[[int], None], gpu_id: int) -> None:
        check(gpu_id)
        cpu_cuda.set_device(gpu_id)

    wrap(iris.Iris, "__init__", start)
    wrap(iris.Iris, "get_device", lambda _, ctx: cpu_cuda.current_gpu())
    wrap(iris.Iris, "get_cu_count", lambda _, ctx: cpu_cuda.SMS)
    wrap(iris, "get_device_id_for_rank", lambda _, rank: rank % cpu_cuda.device_count())
    wrap(iris.hip, "count_devices", lambda _: cpu_cuda.device_count())
    wrap(iris.hip, "get_cu_count", lambda _, device_id=None: cpu_cuda.SMS)
    wrap(iris.hip, "get_device_id", lambda _: cpu_cuda.current_device())
    wrap(iris.hip, "set_device", set_device)
