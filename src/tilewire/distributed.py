"""Importing this registers a backend for `torch.distributed.init_process_group("tilewire")`.

Our collectives serve the calls that they can, and NCCL or gloo serves the rest. Without a GPU they run in
the interpreter, which is for trying a program out.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from tilewire import ops
from tilewire.ops.collectives.reduction import REDUCIBLE
from tilewire.ops.core.work import record_stream
from tilewire.runtime import World, init

NAME = "tilewire"
_HEAP_SIZE, _WORKSPACE_SIZE = 1 << 20, 128 << 20  # a group allocates no tensor of its own
_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
_NAMES_BEFORE_2_13 = {  # of a process group's methods in torch
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}

_ProcessGroup: Any = dist.ProcessGroup  # its stubs differ from what a subclass must do
_Call = Callable[..., Any]  # a collective of ours, with all but the world and `async_op`


def _reduction(options: Any, x: Tensor) -> str | None:
    """Our name for it, if we have it."""
    name = next((name for name, op in _REDUCTIONS.items() if options.reduceOp == op), None)
    return name if x.dtype in REDUCIBLE and (name != "avg" or x.is_floating_point()) else None


def _passed_on(name: str) -> Any:
    return lambda group, *args, **kwargs: getattr(group._others, name)(*args, **kwargs)


class _Group(_ProcessGroup):  # type: ignore[misc]
    """What we do not serve goes to NCCL or gloo."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store, self._timeout = store, timeout
        self._thread = threading.get_ident()
        self._device_type = "cuda" if torch.cuda.is_available() else "cpu"
        # Our base class would call gloo with the GIL held, for which gloo's threads may be waiting.
        self._others = _ProcessGroup(store, rank, size)
        self._add_backend("cpu", self.BackendType.GLOO, dist.ProcessGroupGloo)
        if self._device_type == "cuda":
            self._add_backend("cuda", self.BackendType.NCCL, dist.ProcessGroupNCCL)

    def _add_backend(self, device: str, kind: Any, make: Any) -> None:
        backend = make(PrefixStore(device, self._store), self.rank(), self.size(), self._timeout)
        for group in self, self._others:
            group._register_backend(torch.device(device), kind, backend)
            group._set_default_backend(kind)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Store:
        return self._store

    @functools.cached_property
    def _world(self) -> World:
        """Made by the first collective that needs it, to which all ranks come."""
        mode, seconds = "gpu" if self._device_type == "cuda" else "cpu", self._timeout.total_seconds()
        return init(
            group=self, mode=mode, heap_size=_HEAP_SIZE, workspace_size=_WORKSPACE_SIZE, timeout=seconds
        )

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._world.device)

    def shutdown(self) -> None:
        if "_world" in vars(self):
            self._world.close()
        super().shutdown()

    def _can_serve(self, *tensors: Tensor) -> bool:
        """A world takes calls in one order, so none from a second thread, such as that of `async_save`."""
        is_in_order = threading.get_ident() == self._thread or torch._C._current_graph_task_id() != -1
        are_plain = all(x.device.type == self._device_type and x.layout == torch.strided for x in tensors)
        return is_in_order and are_plain and self.size() > 1

    @torch.no_grad()
    def _serve(self, calls: Sequence[tuple[_Call, Tensor, Tensor]], results: Any) -> Any:
        """Each call takes the first tensor and fills the second. The work's result is `results`."""
        world, on_gpu = self._world, self._device_type == "cuda"
        outs = [out if out.is_contiguous() else out.new_empty(out.shape) for *_, out in calls]
        works = [
            collective(x.reshape(-1), world, out=flat.view(-1), async_op=True)
            for (collective, x, _), flat in zip(calls, outs, strict=True)
        ]
        future: Any = torch.futures.Future(devices=[world.device] if on_gpu else None)
        if on_gpu:
            self._stream.wait_stream(torch.cuda.current_stream())  # where a traced call has run
            record_stream([*outs, *(out for *_, out in calls)], self._stream)  # the caller's does not wait
        # A future makes its waiters follow the stream on which it was set, so the caller's stream runs on.
        with torch.cuda.stream(self._stream) if on_gpu else nullcontext():
            for work, flat, (*_, out) in zip(works, outs, calls, strict=True):
                work.wait()
                if flat is not out:
                    out.copy_(flat)
            future.set_result(results)
        return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]

    def _reduce(self, collective: _Call, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Any:
        """The work, or None if it is not for us."""
        names = [_reduction(options, x) for x in inputs]
        if not all(names) or not self._can_serve(*inputs, *outputs):
            return None
        calls = zip((functools.partial(collective, op=name) for name in names), inputs, outputs, strict=True)
        return self._serve(list(calls), outputs)

    def _copy(self, collective: _Call, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
        if not self._can_serve(*inputs, *outputs):
            return None
        return self._serve([(collective, x, out) for x, out in zip(inputs, outputs, strict=True)], outputs)

    def _pass_on(self, name: str, *args: Any) -> Any:
        return getattr(self._others, name if hasattr(_ProcessGroup, name) else _NAMES_BEFORE_2_13[name])(
            *args
        )

    def allreduce(self, tensors: Any, opts: Any = None, *rest: Any) -> Any:
        opts = dist.AllreduceOptions() if opts is None else opts
        is_usual = isinstance(tensors, list) and len(tensors) == 1 and isinstance(opts, dist.AllreduceOptions)
        work = self._reduce(ops.all_reduce, tensors, tensors, opts) if is_usual else None
        return work or self._others.allreduce(tensors, opts, *rest)

    def allreduce_coalesced(self, tensors: Any, opts: Any) -> Any:
        return self._reduce(ops.all_reduce, tensors, tensors, opts) or self._others.allreduce_coalesced(
            tensors, opts
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Any:
        work = self._reduce(ops.reduce_scatter, [output], [input], opts)
        return work or self._pass_on("reduce_scatter_single", output, input, opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        work = self._reduce(ops.reduce_scatter, outputs, inputs, opts)
        return work or self._pass_on("reduce_scatter_single_coalesced", outputs, inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Any:
        work = self._copy(ops.all_gather, [output], [input])
        return work or self._pass_on("all_gather_single", output, input, opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *opts: Any) -> Any:
        work = self._copy(ops.all_gather, outputs, inputs)
        return work or self._pass_on("all_gather_single_coalesced", outputs, inputs, *opts)

    def broadcast(self, tensors: Any, opts: Any, *rest: Any) -> Any:
        is_usual = isinstance(tensors, list) and len(tensors) == 1
        work = is_usual and self._copy(functools.partial(ops.broadcast, src=opts.rootRank), tensors, tensors)
        return work or self._others.broadcast(tensors, opts, *rest)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, out_sizes: Any, in_sizes: Any, opts: Any
    ) -> Any:
        """Sizes that are even on this rank need not be on the others, so we take no call that gives any."""
        work = None if out_sizes or in_sizes else self._copy(ops.all_to_all, [output], [input])
        return work or self._pass_on("all_to_all_single", output, input, out_sizes, in_sizes, opts)

    allgather, barrier = _passed_on("allgather"), _passed_on("barrier")
    reduce_scatter, send, recv = _passed_on("reduce_scatter"), _passed_on("send"), _passed_on("recv")


for _name, _earlier in _NAMES_BEFORE_2_13.items():
    setattr(_Group, _earlier, getattr(_Group, _name))

dist.Backend.register_backend(NAME, _Group, devices=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
