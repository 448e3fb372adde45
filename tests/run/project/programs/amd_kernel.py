"""Compiles a kernel in AMD's dialect for an NVIDIA GPU that need not be there, and prints its accesses."""

import torch
import triton
import triton.language as tl
from triton.compiler.compiler import AsmDict

from tests.iris.assembly import accesses, assemble
from tilewire.run.gpu import accept_amd_kernels


@triton.jit
def poll(x, kpack: tl.constexpr):  # a parameter of its own must be kept
    seen = tl.load(x, cache_modifier=".cv", volatile=True)
    seen += tl.load(x + 1, cache_modifier=".ca", eviction_policy="evict_last")
    tl.store(x + kpack, seen + tl.load(x + 2, cache_modifier=".cg"), cache_modifier=".wt")


accept_amd_kernels()
ptx = assemble(poll, torch.zeros(4), kpack=3, waves_per_eu=2, matrix_instr_nonkdim=16, num_warps=2)
assert ".reqntid 64" in ptx and AsmDict(ptx=ptx)["amdgcn"] == ptx
print(*sorted(accesses(ptx, "ld.global", "ld.volatile", "st.global")))
