"""One process, no world, and two streams that use the same tensor."""

import torch
import triton
import triton.language as tl


@triton.jit
def bump(x):
    tl.store(x, tl.load(x) + 1)


x, first, second = torch.zeros(1, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
for waits in True, False:
    with torch.cuda.stream(first):
        bump[(1,)](x)
    if waits:
        second.wait_stream(first)
    with torch.cuda.stream(second):
        bump[(1,)](x)
    torch.cuda.synchronize()
    print(x.item(), flush=True)
