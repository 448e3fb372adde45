"""The stand-ins on a GPU: for AMD's dialect of Triton on NVIDIA, and for cards that are not there."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import triton.language as tl
from triton.backends.amd.compiler import HIPOptions
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler.compiler import AsmDict
from triton.runtime.jit import JITFunction

from tilewire.iris import hip
from tilewire.run import nccl
from tilewire.run.devices import Redirection, index_of, local_ranks
from tilewire.run.options import Options
from tilewire.run.patching import show_to_script, wrap

_AMD_OPTIONS = {field.name for field in dataclasses.fields(HIPOptions)} - {
    field.name for field in dataclasses.fields(CUDAOptions)
}


def install(options: Options) -> None:
    if not torch.version.hip:
        accept_amd_kernels()
    if cards := torch.cuda.device_count():
        SharedCards(cards).install()


def accept_amd_kernels() -> None:
    def run(original: Callable[..., Any], kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
        for name in _AMD_OPTIONS.intersection(kwargs).difference(kernel.arg_names):
            del kwargs[name]
        return original(kernel, *args, **kwargs)

    wrap(JITFunction, "run", run)
    wrap(AsmDict, "__missing__", lambda find, asm, key: asm["ptx"] if key == "amdgcn" else find(asm, key))
    wrap(tl, "load", _without_refused_hints)
    wrap(tl, "store", _without_refused_hints)


def _without_refused_hints(access: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """ptxas takes one of `volatile`, an eviction policy and a cache modifier. The last two are hints."""
    call = inspect.signature(access).bind(*args, **kwargs)
    given = [
        name
        for name in ("volatile", "eviction_policy", "cache_modifier")
        if _is_set(call.arguments.get(name))
    ]
    for name in given[1:]:
        del call.arguments[name]
    return access(*call.args, **call.kwargs)


def _is_set(argument: Any) -> bool:
    return bool(argument.value if isinstance(argument, tl.constexpr) else argument)


class SharedCards:
    """GPU n is card n mod `cards`. Redirecting slows each call of torch's, so it starts only when needed."""

    def __init__(self, cards: int) -> None:
        self._cards, self._redirecting = cards, False

    def install(self) -> None:
        for module in torch.cuda, torch.cuda.memory:
            wrap(module, "_get_device_index", lambda find, *args, **kwargs: self._card(find(*args, **kwargs)))
        show_to_script(torch.cuda, {"device_count": self._device_count})
        wrap(hip, "count_devices", lambda _: self._device_count())
        nccl.use_gloo(when=self._are_too_few)
        wrap(dist.ProcessGroup, "barrier", self._barrier)
        for name in "send", "recv":
            wrap(dist.ProcessGroup, name, functools.partial(self._through_the_host, receives=name == "recv"))
        self._are_too_few(None)

    def _device_count(self) -> int:
        return max(self._cards, local_ranks())

    def _card(self, index: int) -> int:
        if index < self._cards:
            return index
        self._redirect()
        return index % self._cards

    def _are_too_few(self, world_size: int | None) -> bool:
        """Then ranks share a card, which NCCL refuses."""
        if too_few := local_ranks(world_size) > self._cards:
            self._redirect()
        return too_few

    def _redirect(self) -> None:
        if not self._redirecting:
            self._redirecting = True
            Redirection(self._place).install()

    def _place(self, device: Any) -> torch.device:
        index = index_of(device)
        return torch.device("cuda") if index is None else torch.device("cuda", index % self._cards)

    def _barrier(self, barrier: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if self._redirecting and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # as NCCL's does
        return barrier(group, *args, **kwargs)

    def _through_the_host(
        self,
        transfer: Callable[..., Any],
        group: Any,
        tensors: list[torch.Tensor],
        *args: Any,
        receives: bool,
    ) -> Any:
        """gloo's collectives take a GPU's tensors, but its sends and receives do not."""
        if not tensors[0].is_cuda or dist.get_backend(group) != "gloo":
            return transfer(group, tensors, *args)
        staged = tensors[0].cpu()
        work = transfer(group, [staged], *args)
        return nccl.Then(work, lambda: tensors[0].detach().copy_(staged)) if receives else work
