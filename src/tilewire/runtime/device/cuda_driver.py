"""The calls of NVIDIA's driver that torch does not offer: SM partitions and attributes."""

from typing import Any

import torch

from tilewire.errors import TilewireError

_SM_GRANULARITY = 8  # partitions on Hopper and later come in multiples of this
_IGNORE_CLUSTERS = 1  # a flag of the split, whose name differs between releases of the bindings


def driver() -> Any:
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        raise TilewireError(
            "NVIDIA GPUs need cuda-bindings, which this torch did not bring; install tilewire[cuda]"
        ) from error
    return bindings


def call(name: str, *args: Any) -> Any:
    status, *results = getattr(driver(), name)(*args)
    if status != driver().CUresult.CUDA_SUCCESS:
        raise TilewireError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


class Partition:
    """A green context: streams made here run on its SMs alone."""

    def __init__(self, device: Any, resource: Any) -> None:
        self.sms: int = resource.sm.smCount
        flags = driver().CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        self._context = call(
            "cuGreenCtxCreate", call("cuDevResourceGenerateDesc", [resource], 1), device, flags
        )

    def new_stream(self, priority: int = 0) -> torch.cuda.Stream:
        flags = driver().CUstream_flags.CU_STREAM_NON_BLOCKING
        return torch.cuda.ExternalStream(int(call("cuGreenCtxStreamCreate", self._context, flags, priority)))


def split_card(ranks: int, sms_per_rank: int | None = None) -> list[Partition]:
    """Divide the current GPU into `ranks` disjoint partitions of equal size."""
    torch.zeros(1, device="cuda")  # the primary context must exist first
    device = call("cuDeviceGet", torch.cuda.current_device())
    whole = call("cuDeviceGetDevResource", device, driver().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    largest = whole.sm.smCount // ranks // _SM_GRANULARITY * _SM_GRANULARITY
    for sms in [sms_per_rank] if sms_per_rank else range(largest, 0, -_SM_GRANULARITY):
        for flags in (0, _IGNORE_CLUSTERS):
            if ranks * sms <= whole.sm.smCount:
                groups, count, _ = call("cuDevSmResourceSplitByCount", ranks, whole, flags, sms)
                if count >= ranks and groups[0].sm.smCount == sms:  # the driver may round up
                    return [Partition(device, group) for group in groups[:ranks]]
    if sms_per_rank:
        raise ValueError(
            f"this GPU's {whole.sm.smCount} SMs cannot be divided into {ranks} partitions of "
            f"sms_per_rank={sms_per_rank}; use an even number up to {whole.sm.smCount // ranks // 2 * 2}"
        )
    raise ValueError(
        f"mode='split' gives each rank at least {_SM_GRANULARITY} SMs, and this GPU's {whole.sm.smCount} "
        f"do not serve ranks={ranks}; use fewer ranks, or mode='gpu'"
    )


def has_host_atomics(index: int) -> bool:
    attribute = driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED
    return bool(call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", index)))


def has_peer_atomics(index: int, peer_index: int) -> bool:
    attribute = driver().CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    cards = call("cuDeviceGet", index), call("cuDeviceGet", peer_index)
    return bool(call("cuDeviceGetP2PAttribute", attribute, *cards))


def prefer_shared_memory(function: int) -> None:
    """An SM divides L1 from shared memory only when idle, so kernels that share one must agree."""
    attribute = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    call("cuFuncSetAttribute", driver().CUfunction(function), attribute, 100)


def upload_graph(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    call("cuGraphUpload", driver().CUgraphExec(graph.raw_cuda_graph_exec()), stream.cuda_stream)
    stream.synchronize()
