"""What GPU programs ask of torch and NCCL. Every assertion holds on two real cards too."""

import io
import os
import sys
import threading

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch.cuda import Event, Stream
from torch.distributed.device_mesh import init_device_mesh


@triton.jit
def add_one(x):
    tl.store(x + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + 1)


rank = int(os.environ["LOCAL_RANK"])
assert torch.cuda.is_available() and torch.cuda.device_count() >= 2
torch.cuda.set_device(rank)
dist.init_process_group(backend="nccl")
device = torch.device("cuda", rank)

# A move copies, and a tensor that is already there stays.
host = torch.zeros(4).pin_memory()
for moved in host.cuda(), host.cuda(rank), host.to(device), host.to(f"cuda:{rank}", non_blocking=True):
    before = moved.cpu()
    add_one[(1,)](moved)
    assert moved.is_cuda and moved.tolist() == [1] * 4 and before.tolist() == host.tolist() == [0] * 4
    derived = torch.empty_like(moved) + 1
    assert moved.cuda() is moved and derived.to(device) is derived

assert not host.is_cuda and moved.cpu().device.type == "cpu" and moved.device == derived.device
assert moved.device.type == "cuda" and moved.to(torch.device("cpu")) is not moved and host.cpu() is host
add_one[(1,)](torch.as_tensor(host.numpy(), device="cuda"))
assert host.tolist() == [0] * 4
with torch.device("cuda"):
    by_default = torch.ones(4)
torch.set_default_device("cuda")
also = torch.ones(4)
torch.set_default_device(None)
assert by_default.cuda() is by_default and also.cuda() is also


class Shifted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.is_cuda
        return gradient + torch.ones(4, device="cuda")


Shifted.apply(by_default.requires_grad_()).sum().backward()
assert by_default.grad.tolist() == [2] * 4
torch.save(host, saved := io.BytesIO())
add_one[(1,)](torch.load(io.BytesIO(saved.getvalue()), map_location="cuda"))
made = []
thread = threading.Thread(target=lambda: made.append(torch.ones(4, device=device)))
thread.start()
thread.join()
add_one[(1,)](made[0])
draws = [torch.rand(4, device=device, generator=torch.Generator(device).manual_seed(1)) for _ in range(2)]
assert torch.equal(*draws)
with torch.autocast("cuda", dtype=torch.bfloat16):
    assert torch.nn.Linear(4, 4).to(device)(made[0]).dtype == torch.bfloat16

# Streams keep their order, and a collective follows the current one.
x, side, done = torch.full((4,), float(rank), device=rank), Stream(), Event()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    add_one[(1,)](x)
    dist.all_reduce(x)
    add_one[(1,)](x)
    done.record()
done.wait()
assert x.tolist() == [4] * 4 and done.query()
assert triton.testing.do_bench(lambda: add_one[(1,)](x), warmup=1, rep=1) > 0

own, both = torch.full((2,), rank + 1.0, device=device), torch.empty(4, device=device)
dist.all_gather_into_tensor(both, own)
assert both.tolist() == [1, 1, 2, 2]
dist.reduce_scatter_tensor(own, both, op=dist.ReduceOp.AVG)
assert own.tolist() == [rank + 1] * 2
swapped = torch.empty_like(own)
dist.all_to_all_single(swapped, own)
assert swapped.tolist() == [1, 2]
for request in dist.batch_isend_irecv(
    [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, swapped, 1 - rank)]
):
    request.wait()
assert swapped.tolist() == [2 - rank] * 2
dist.broadcast(own, 1, group=dist.new_group([0, 1], backend="nccl"))
dist.all_reduce(own, group=init_device_mesh("cuda", (2,)).get_group())
assert own.tolist() == [4, 4]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device), device_ids=[rank])
model(swapped).sum().backward()
assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
dist.barrier(device_ids=[rank])
print(f"rank {rank} of {os.environ['WORLD_SIZE']} was given {sys.argv[1:]}\n", end="")
dist.destroy_process_group()
