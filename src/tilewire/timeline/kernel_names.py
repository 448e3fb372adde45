"""What a kernel does, from its name."""

import functools
import re

from tilewire.timeline.model import Kind

ANONYMOUS_NAMESPACE = r"\(anonymous namespace\)::|<unnamed>::"

_WORD = r"(?<![A-Za-z])"
_COLLECTIVE = (
    rf"(?:{_WORD}all|(?<=shot)all|All)_?(?:[Rr]educe|[Gg]ather|(?:[Tt]o|2)_?[Aa]ll)|[Rr]educe_?[Ss]catter"
)
_GEMM = r"(?i:gemm|matmul)"

# The first row that has a match in the function's name decides. Template arguments and parameter types
# are no part of that name: they say nothing. Each row gives the repository or file that has such kernels.
_KERNELS = (
    (Kind.FUSED, r"^tilewire_fused_", "tilewire"),
    (Kind.COMPUTE, r"^tilewire_(?:gemm|local_)", "tilewire"),
    (Kind.COMM, r"^tilewire_", "tilewire"),
    # Inductor names a kernel after the operators around it, collectives among them.
    (Kind.COMPUTE, r"^triton_[a-z]{3}_fused", "pytorch/pytorch, torch/_inductor"),
    (Kind.FUSED, r"mega_moe_impl", "deepseek-ai/DeepGEMM"),
    (Kind.FUSED, r"^kernel_consumer_gemm", "ByteDance-Seed/Triton-distributed"),
    (Kind.COMM, rf"{_WORD}(?:nccl|rccl|msccl)", "NVIDIA/nccl, ROCm/rccl, microsoft/mscclpp"),
    (Kind.COMM, rf"{_WORD}oneccl_|^hccl::", "uxlfoundation/oneCCL; pytorch/kineto, for MTIA"),
    (Kind.COMM, rf"{_WORD}(?:nvshmem|rocshmem)|_on_stream_kernel", "NVIDIA/nvshmem, ROCm/rocSHMEM"),
    (Kind.COMM, r"symmetric_memory|multimem_\w*_kernel", "pytorch/pytorch, c10d/symm_mem"),
    (Kind.COMM, rf"{_WORD}(?:deep_ep|hybrid_ep::)", "deepseek-ai/DeepEP"),
    (Kind.COMM, r"(?:intranode|internode(?:_ll)?)::|notify_(?:dispatch|combine)", "DeepEP, cut short"),
    (Kind.COMM, r"cross_device_reduce|quickreduce", "vllm-project/vllm, sgl-project/sglang, ROCm/aiter"),
    (Kind.COMM, r"aiter::ar_ll_", "ROCm/aiter"),
    (Kind.COMM, rf"{_WORD}(?:mori::|Ep(?:Dispatch|Combine))", "ROCm/mori, src/ops"),
    (Kind.COMM, r"userbuffers_", "NVIDIA/TransformerEngine, userbuffers.cu; NVIDIA/TensorRT-LLM"),
    (Kind.COMM, r"moe_comm::|moeA2A", "NVIDIA/TensorRT-LLM, moeAlltoAllKernels.cu; flashinfer-ai/flashinfer"),
    (Kind.COMM, r"^(?:dispatch|combine)Kernel$", "perplexityai/pplx-kernels"),
    (Kind.COMM, r"a2a_(?:dispatch|combine)_(?:send|recv)", "perplexityai/pplx-garden"),
    (Kind.COMM, r"MultiGpuBarrierKernel", "openxla/xla"),
    # Most kernels that communicate are named for their collective, with its GEMM if they have one.
    (Kind.FUSED, rf"^(?=.*{_GEMM}).*(?:{_COLLECTIVE})", "any"),
    (Kind.COMM, _COLLECTIVE, "FlashInfer, AITER, TensorRT-LLM, vLLM, PyTorch, MSCCL++, XLA, TVM and others"),
)

# Some formats list transfers, fills, events and barriers among the kernels, and only the name tells.
_NOT_KERNELS = (
    (Kind.COPY, r"\[CUDA (?:memcpy|Unified Memory)|Mem[cC]py(?:\b|[HDP](?:2|to)[HDP])", "CUPTI, XLA"),
    (Kind.OTHER, r"\[CUDA memset|Mem[sS]et(?:\b|D\d)", "CUPTI, XLA"),
    (Kind.OTHER, r"(?:Event|Stream|Context) (?:Sync|Record|Wait Event)$", "pytorch/kineto"),
    (Kind.COPY, r"MEMORY_COPY", "ROCm/rocprofiler-sdk"),
    (Kind.COPY, r"Copy(?:Host|Device)To(?:Host|Device)(?:2D)?\b", "ROCm/clr"),
    (Kind.OTHER, r"(?:Fill(?:Buffer|Image)|(?:Internal)?Marker|Barrier)$", "ROCm/clr"),
    (Kind.COPY, r"dma_request\b", "MTIA"),
    (Kind.OTHER, r"event_(?:record|wait|record_and_wait)\b", "MTIA"),
    (Kind.COPY, r"zeCommandListAppend(?:Memory|Image)Copy", "Level Zero"),
    (Kind.COPY, r"clEnqueue(?:Read|Write|Copy|SVMMemcpy|Memcpy)", "OpenCL"),
    (Kind.OTHER, r"zeCommandListAppend|clEnqueue", "Level Zero, OpenCL"),
)

# Matched in lower case and without separators: Kineto's `_allgather_base` is XLA's `all-gather-start`.
_OPERATIONS = {
    "barrier": "barrier",
    "allreduce|crossdevice": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall|all2all|a2a|dispatch|combine": "all_to_all",
    "broadcast": "broadcast",
    "sendrecv|collectivepermute": "send_recv",
    "send": "send",
    "recv": "recv",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
_MAX_NAME_LENGTH = 4096
_MANGLED_PART = re.compile(r"L?(\d{1,4})")


@functools.lru_cache(4096)
def kind_of(name: str) -> Kind:
    for kind, pattern, _ in _NOT_KERNELS:
        if re.match(pattern, name):
            return kind
    function = _function(name)
    return next((kind for kind, pattern, _ in _KERNELS if re.search(pattern, function)), Kind.COMPUTE)


@functools.lru_cache(4096)
def operation_of(name: str) -> str:
    """The collective that a kernel, a library call or a profiler's label is named for, or "other"."""
    words = re.sub(r"[_-]", "", _function(name).lower())
    return next(
        (operation for pattern, operation in _OPERATIONS.items() if re.search(pattern, words)), "other"
    )


def _function(name: str) -> str:
    """The function's own name with its namespaces, whether or not it is mangled."""
    name = name[:_MAX_NAME_LENGTH]
    if mangled := re.match(r"_ZN?(?=L?\d)", name):
        parts, at = [], mangled.end()
        while length := _MANGLED_PART.match(name, at):
            at = length.end() + int(length[1])
            parts.append(name[length.end() : at])
        return "::".join(part for part in parts if not part.startswith("_GLOBAL__N"))
    name = re.sub(ANONYMOUS_NAMESPACE, "", name)
    # Parentheses go first: a return type such as `enable_if<(8) > (0)>` may hold a lone angle bracket.
    for innermost in (r"\([^()]*\)", r"<[^<>]*>"):
        removed = 1
        while removed:
            name, removed = re.subn(innermost, "", name)
    return re.split(r"[<(]", name, maxsplit=1)[0].removeprefix("void ").strip()
