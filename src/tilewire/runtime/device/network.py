"""The data plane between nodes: NCCL or gloo, among the ranks that have the same local rank on each."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from tilewire.errors import RankFailure
from tilewire.runtime.control.node import Control
from tilewire.runtime.settings import setting_variables

_NEVER = timedelta(days=365)  # internode control keeps the time, and knows who is late
_LONGEST_NAP_SECONDS = 0.02
_CONTROL_FIRST_SECONDS = 2.0

_captured_groups: list[Any] = []  # NCCL cannot shut down while a CUDA graph refers to it


class Transfer(NamedTuple):
    """One collective between the nodes, on contiguous tensors of any type."""

    kind: Literal["all_gather", "all_to_all", "broadcast", "shift"]
    sent: torch.Tensor
    received: torch.Tensor
    root: int = 0  # of a broadcast; for a shift, how many nodes on it sends


def _nccl_group(store: Store, node: int, nodes: int) -> Any:
    """It must leave errors to us: by default torch's watchdog would abort the process when a peer dies."""
    with setting_variables({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}):  # a group reads it once, as it is made
        return dist.ProcessGroupNCCL(store, node, nodes, _NEVER)  # type: ignore[arg-type]


class NetworkGroup:
    def __init__(self, store: Store, node: int, nodes: int, device: torch.device, control: Control) -> None:
        self.node, self.nodes, self._control = node, nodes, control
        self._on_gpu, self._captured = device.type != "cpu", False
        self._group: Any = (
            _nccl_group(store, node, nodes)
            if self._on_gpu
            else dist.ProcessGroupGloo(store, node, nodes, _NEVER)
        )
        self._tokens = torch.zeros(2, nodes, 4, dtype=torch.int32, device=device)

    def connect(self) -> None:
        """NCCL connects for each kind of collective when it first runs, and the host waits meanwhile."""
        sent, received = self._tokens
        self.align()
        with self.carrying([Transfer("all_to_all", sent, received), Transfer("broadcast", sent, sent)]):
            pass

    def gather_signatures(self, own: int) -> torch.Tensor:
        """A row for each node. It has the size of `align`, so it also ends if another node makes that."""
        sent, received = torch.full_like(self._tokens[0, 0], own), torch.zeros_like(self._tokens[1])
        with self.carrying([Transfer("all_gather", sent, received)]):
            return received

    def align(self) -> None:
        """A barrier between the nodes, on the current stream."""
        with self.carrying([Transfer("all_gather", self._tokens[0, 0], self._tokens[1])]):
            pass

    @contextmanager
    def carrying(self, transfers: Sequence[Transfer]) -> Iterator[None]:
        """Run the transfers after what the current stream holds, and beside what the block queues."""
        self._control.raise_if_failed()
        with self._explaining_errors():
            works = [self._start(transfer) for transfer in transfers if transfer.sent.numel()]
        yield
        for work in works:
            began = time.monotonic()
            while not self._on_gpu and not work.is_completed():
                self._control.raise_if_failed()
                time.sleep(min((time.monotonic() - began) / 8, _LONGEST_NAP_SECONDS))
            with self._explaining_errors():
                work.wait()  # on a GPU the stream waits, and not the host

    def abort(self) -> None:
        """End the kernels that wait for other nodes."""
        if self._on_gpu:
            self._group.abort()

    def close(self) -> None:
        if self._captured:
            _captured_groups.append(self._group)
        elif self._on_gpu:
            self._group.shutdown()
        self._group = None

    def _start(self, transfer: Transfer) -> Any:
        self._captured |= self._on_gpu and torch.cuda.is_current_stream_capturing()
        sent, received = (tensor.view(-1).view(torch.uint8) for tensor in (transfer.sent, transfer.received))
        if transfer.kind == "all_gather":
            return self._group._allgather_base(received, sent)
        if transfer.kind == "all_to_all":
            return self._group.alltoall_base(received, sent, [], [], dist.AllToAllOptions())
        if transfer.kind == "shift":
            counts = (
                [len(sent) * (node == peer % self.nodes) for node in range(self.nodes)]
                for peer in (self.node - transfer.root, self.node + transfer.root)
            )
            return self._group.alltoall_base(received, sent, *counts, dist.AllToAllOptions())
        options = dist.BroadcastOptions()
        options.rootRank = transfer.root
        return self._group.broadcast([sent if self.node == transfer.root else received], options)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """A broken connection is a symptom. Internode control is about to learn the cause."""
        try:
            yield
        except RuntimeError as error:
            deadline = time.monotonic() + _CONTROL_FIRST_SECONDS
            while time.monotonic() < deadline:
                self._control.raise_if_failed()
                time.sleep(_LONGEST_NAP_SECONDS)
            raise self._control.fail(RankFailure(f"a transfer between nodes failed: {error}")) from error
