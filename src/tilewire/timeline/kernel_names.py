"""What a kernel does, from its name."""

import re

from tilewire.timeline.model import Kind

ANONYMOUS_NAMESPACE = r"\(anonymous namespace\)::|<unnamed>::"

# Matched against the function's name alone: a template argument or parameter type says nothing.
# Mangled names hold the same words between digits, so no pattern relies on `::` or a word boundary.
_COMMUNICATION = re.compile(
    r"""
      (?<![A-Za-z]) (?: nccl | rccl | msccl | oneccl_ | nvshmem | rocshmem | deep_ep )
    | _on_stream_kernel                                                     # NVSHMEM's collectives
    | (?: intranode | internode (?:_ll)? ) :: | notify_ (?: dispatch | combine )  # DeepEP, cut short
    | ^ (?: void\ )? all (?: reduce | gather ) (?: \d | AllToAll | AllPairs )     # MSCCL++, no namespace
    | symmetric_memory | multimem_\w*_kernel | (?: one | two ) _shot_all_reduce   # PyTorch
    | (?: one | two ) ShotAllReduce
    | cross_device_reduce | quickreduce | allreduce_fusion_kernel           # vLLM
    """,
    re.VERBOSE,
)
_OURS = re.compile(r"tilewire_(?:(?P<FUSED>fused_)|(?P<COMPUTE>gemm|local_)|(?P<COMM>))")

# Some formats list transfers, fills and barriers among the kernels, and only the name tells them apart.
_COPY = re.compile(
    r"""
      \[CUDA\ (?: memcpy | Unified\ Memory ) | Mem[cC]py (?: \b | [HDP] (?: 2 | to ) [HDP] )
    | MEMORY_COPY | Copy (?: Host | Device ) To (?: Host | Device ) \b
    | zeCommandListAppend (?: Memory | Image ) Copy | clEnqueue (?: Read | Write | Copy | SVMMemcpy | Memcpy )
    """,
    re.VERBOSE,
)
_OTHER = re.compile(r"\[CUDA memset|Mem[sS]et\b|zeCommandListAppend|clEnqueue")


def kind_of(name: str) -> Kind:
    if ours := _OURS.match(name):
        return Kind[str(ours.lastgroup)]
    if _COPY.match(name):
        return Kind.COPY
    if _OTHER.match(name):
        return Kind.OTHER
    function = re.split(r"[<(]", re.sub(ANONYMOUS_NAMESPACE, "", name), maxsplit=1)[0]
    return Kind.COMM if _COMMUNICATION.search(function) else Kind.COMPUTE
