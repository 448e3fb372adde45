"""The choices that are made for four ranks on two cards. None of them needs a card."""

import os

import torch
import torch.distributed as dist

from tilewire.run.gpu import SharedCards

os.environ["LOCAL_WORLD_SIZE"] = "4"
SharedCards(2).install()
assert torch.cuda.device_count() == 4 and torch.cuda.device(3).idx == 1
print(
    *(
        torch._C._nn._parse_to(name)[0]
        for name in (0, "cuda:1", "cuda:2", torch.device("cuda", 3), "cuda", "cpu")
    )
)
dist.init_process_group(
    "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:3")
)
dist.barrier(device_ids=[3])
print(dist.get_backend())
