"""`tilewire info`: what is installed, and what works on this machine."""

import argparse
import platform
from typing import Any

import tilewire as tw


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Show versions and devices. Then start a small world in each mode and on each link, which tests\n"
        "peer access by a real write and read. The exit status is 1 if no world starts."
    )
    parser.epilog = "examples:\n  tilewire info\n  CUDA_VISIBLE_DEVICES=0,3 tilewire info"


def _describe(world: Any) -> str:
    return "with atomics" if world.has_atomics else "without atomics"


def run(args: argparse.Namespace) -> int:
    import torch
    import triton

    print(f"tilewire {tw.__version__}, Python {platform.python_version()}, {platform.platform()}")
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'absent'}"
    print(f"torch {torch.__version__} ({runtime}), triton {triton.__version__}")
    gpus = torch.cuda.device_count()
    for index in range(gpus):
        card = torch.cuda.get_device_properties(index)
        print(f"GPU {index}: {card.name}, {card.multi_processor_count} SMs, {card.total_memory >> 30} GiB")
    if not gpus:
        print("no GPU")

    usable = 0
    for mode, ranks in [("gpu", max(gpus, 2)), ("split", 2), ("cpu", 2)]:
        for link in ("device", "host"):
            try:
                atomics = tw.spawn(_describe, ranks, mode=mode, link=link, heap_size=1 << 20)[0]
            except (RuntimeError, ValueError) as error:
                verdict = f"not usable: {error}"
            else:
                usable += 1
                sharing = " sharing one card in turns" if mode == "gpu" and gpus == 1 else ""
                verdict = f"usable, {atomics}; {ranks} ranks{sharing} passed the peer test"
            print(f"mode={mode:<5} link={link:<6} {verdict}", flush=True)
    return 0 if usable else 1
