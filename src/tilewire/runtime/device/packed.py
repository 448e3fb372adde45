"""Kernel launches, copies and stream waits on arguments that are packed once, for NVIDIA's driver.

Triton's launcher parses every argument and encodes every TMA descriptor on each launch, which costs more than
`torch.mm` does. Here a launch only writes the addresses that changed. All that this module assumes of
Triton is the order of a kernel's parameters: `parameter_types` checks that against the driver, and a test
holds the packed launch against the ordinary one.
"""

import ctypes
import functools
import struct
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import triton
from torch import Tensor
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.errors import TilewireError
from tilewire.runtime.steps import Action, View

# From cuda.h.
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_MEMORY_TYPE_UNIFIED = 4
_L2_PROMOTION_128B = 2
_TENSOR_MAP_BYTES = 128

_SIZES = {"i32": 4, "i64": 8, "fp32": 4, "pointer": 8, "tensor map": _TENSOR_MAP_BYTES}
_SCRATCH_POINTERS = 2  # Triton appends one for descriptors made in the kernel, and one for its profiler
_WORD = 2**64 - 1


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _require(status: int, what: str) -> None:
    if status:
        raise TilewireError(f"{what} failed with CUDA error {status}")


def _flat(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        yield from _flat(item) if isinstance(item, tuple) else [item]


def parameter_types(compiled: Any, args: Sequence[Any]) -> list[str] | None:
    """The type of each of the flattened `args`, or None if the kernel's parameters are not as we expect."""
    metadata, driver = compiled.metadata, _driver()
    if metadata.num_ctas != 1 or metadata.profile_scratch_size or not hasattr(driver, "cuFuncGetParamInfo"):
        return None
    types, expected = [], []
    for arg, name in zip(_flat(args), _flat([*compiled.src.signature.values()]), strict=False):
        types.append("pointer" if name[0] == "*" else "tensor map" if name.startswith("tensordesc") else name)
        if name != "constexpr":
            expected.append(_SIZES.get(types[-1]))
        if types[-1] == "tensor map":
            expected += [4] * len(arg.shape) + [8] * len(arg.shape)
    found, offset, size = list[int](), c_size_t(), c_size_t()
    function = c_void_p(compiled.function)
    while not driver.cuFuncGetParamInfo(function, c_size_t(len(found)), byref(offset), byref(size)):
        found.append(size.value)
    return types if found == expected + [8] * _SCRATCH_POINTERS else None


def _encode(tensor_map: c_void_p, descriptor: TensorDescriptor, layout: dict[str, Any], address: int) -> int:
    """The driver lists dimensions from the innermost. Elements past an edge read as zero."""
    rank, element = len(descriptor.shape), TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]]
    shape = (c_uint64 * rank)(*descriptor.shape[::-1])
    strides = (c_uint64 * rank)(*[stride * layout["elem_size"] for stride in descriptor.strides[-2::-1]])
    box, steps = (c_uint32 * rank)(*layout["block_size"][::-1]), (c_uint32 * rank)(*[1] * rank)
    how = (0, layout["swizzle"], _L2_PROMOTION_128B, 0)
    encode = _driver().cuTensorMapEncodeTiled
    return int(encode(tensor_map, element, rank, c_void_p(address), shape, strides, box, steps, *how))


class PackedLaunch:
    """An `Action`. Where the driver refuses it, as on a thread with no context, `ordinary` runs."""

    def __init__(
        self,
        compiled: Any,
        types: list[str],
        args: Sequence[Any],
        programs: int,
        stream: int,
        scratch: int,
        ordinary: Action,
    ) -> None:
        flat, metadata = list(_flat(args)), compiled.metadata
        layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
        maps = types.count("tensor map")
        # Tensor maps come first, on their alignment, and then a word for each other parameter.
        self._memory = (c_uint64 * ((maps + 1) * _TENSOR_MAP_BYTES // 8 + len(flat) + 6 * maps + 2))()
        skipped = -ctypes.addressof(self._memory) % _TENSOR_MAP_BYTES
        next_map = ctypes.addressof(self._memory) + skipped
        first_word = next_map + maps * _TENSOR_MAP_BYTES
        self._words = memoryview(self._memory).cast("B")[skipped + maps * _TENSOR_MAP_BYTES :].cast("Q")
        self._pointers: list[tuple[int, int, int]] = []  # word, slot, offset
        self._maps: list[tuple[c_void_p, int, int]] = []  # tensor map, slot, offset
        words: list[int] = []
        parameters: list[int] = []
        self._usable = True

        def add(*values: int) -> None:
            for value in values:
                parameters.append(first_word + 8 * len(words))
                words.append(value)

        for arg, kind in zip(flat, types, strict=True):
            if kind == "tensor map":
                tensor_map, base = c_void_p(next_map), arg.base
                parameters.append(next_map)
                next_map += _TENSOR_MAP_BYTES
                if type(base) is View:
                    self._maps.append((tensor_map, base.slot, base.offset))
                address = scratch if type(base) is View else base.data_ptr()
                self._usable &= not _encode(tensor_map, arg, next(layouts), address)
                add(*arg.shape, *arg.strides)
            elif type(arg) is View:
                self._pointers.append((len(words), arg.slot, arg.offset))
                add(0)
            elif kind == "pointer":
                add(arg.data_ptr())
            elif kind != "constexpr":
                add(int.from_bytes(struct.pack("<f", arg), "little") if kind == "fp32" else arg & _WORD)
        add(scratch, 0)
        struct.pack_into(f"{len(words)}Q", self._words, 0, *words)

        # A CUlaunchConfig, whose fifth word is the stream, and then its one attribute.
        self._config = (c_uint64 * 16)()
        attribute = ctypes.addressof(self._config) + 7 * 8
        struct.pack_into(
            "7IPPQQi",
            self._config,
            0,
            programs,
            1,
            1,
            32 * metadata.num_warps,
            1,
            1,
            metadata.shared,
            0,
            attribute,
            bool(metadata.launch_pdl),
            _PROGRAMMATIC_STREAM_SERIALIZATION,
            1,
        )
        self._arguments = (
            self._config,
            c_void_p(compiled.function),
            (c_void_p * len(parameters))(*parameters),
            None,
        )
        self._launch, self._replace = _driver().cuLaunchKernelEx, _driver().cuTensorMapReplaceAddress
        self._stream, self._ordinary, self._hooks = stream, ordinary, triton.knobs.runtime

    def __call__(self, tensors: Sequence[Tensor], streams: Sequence[int]) -> None:
        words, hook = self._words, self._hooks.launch_enter_hook
        refused = not self._usable or getattr(hook, "calls", hook)  # a profiler's hook must see the launch
        for word, slot, offset in self._pointers:
            words[word] = tensors[slot].data_ptr() + offset
        for tensor_map, slot, offset in self._maps:
            refused = refused or self._replace(tensor_map, c_void_p(tensors[slot].data_ptr() + offset))
        self._config[4] = streams[self._stream]
        if refused or self._launch(*self._arguments):
            self._ordinary(tensors, streams)


def _address(part: Tensor | View, tensors: Sequence[Tensor]) -> int:
    return tensors[part.slot].data_ptr() + part.offset if isinstance(part, View) else part.data_ptr()


def packed_copy(dst: Tensor | View, src: Tensor | View, stream: int) -> Action:
    """torch would use a kernel where rows are strided; this always leaves the copy to the driver."""
    itemsize, (*outer, width) = src.dtype.itemsize, src.shape
    rows, driver = outer[0] if outer else 1, _driver()
    dst_pitch, src_pitch = ((x.strides if isinstance(x, View) else x.stride())[0] for x in (dst, src))
    nbytes = c_size_t(rows * width * itemsize)

    def contiguous(tensors: Sequence[Tensor], streams: Sequence[int]) -> None:
        target, source = c_uint64(_address(dst, tensors)), c_uint64(_address(src, tensors))
        _require(driver.cuMemcpyAsync(target, source, nbytes, c_void_p(streams[stream])), "a copy")

    # A CUDA_MEMCPY2D: seven words for each side, of which the fifth is the address, and then the extent.
    sides = ((0, 0, _MEMORY_TYPE_UNIFIED, 0, 0, 0, pitch * itemsize) for pitch in (src_pitch, dst_pitch))
    copy = (c_uint64 * 16)(*_flat([*sides]), width * itemsize, rows)

    def strided(tensors: Sequence[Tensor], streams: Sequence[int]) -> None:
        copy[4], copy[11] = _address(src, tensors), _address(dst, tensors)
        _require(driver.cuMemcpy2DAsync_v2(copy, c_void_p(streams[stream])), "a copy")

    return contiguous if rows == 1 or dst_pitch == src_pitch == width else strided


def packed_wait(event: int, stream: int, other: int) -> Action:
    """One event serves every wait, as a stream takes note of it when the wait is queued."""
    driver, handle = _driver(), c_void_p(event)

    def wait(tensors: Sequence[Tensor], streams: Sequence[int]) -> None:
        if streams[stream] != streams[other]:
            status = driver.cuEventRecord(handle, c_void_p(streams[other]))
            _require(
                status or driver.cuStreamWaitEvent(c_void_p(streams[stream]), handle, 0), "a stream's wait"
            )

    return wait
