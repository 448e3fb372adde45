"""The modules of `transformers` for an fp8 checkpoint: which we can run, and how their scales are cut."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tilewire.errors import TilewireError
from tilewire.nn.layers.layout import Layout
from tilewire.ops.fp8 import BLOCK, GROUP, fp8_types
from tilewire.ops.op import cdiv
from tilewire.runtime import World

SCALE = "_scale_inv"  # follows a weight's name; despite that name, the weight is multiplied by it

_DEQUANTIZE = "load the model with quantization_config=FineGrainedFP8Config(dequantize=True)"


def is_quantized(module: nn.Module) -> bool:
    kind = type(module)
    is_theirs = kind.__module__ == "transformers.integrations.finegrained_fp8"
    return is_theirs and kind.__name__ in ("FP8Linear", "FP8Experts")


def require_block_scales(module: Any, names: list[str], world: World) -> None:
    """Our GEMMs must compute what the module's own do with the weights of those names."""
    arch, blocks = world._launcher.hardware.arch, module.block_size and tuple(module.block_size)
    dtypes = {getattr(module, name).dtype for name in names} - {*fp8_types(arch)}
    if module.activation_scheme != "dynamic":
        problem = f"its activations have {module.activation_scheme} scales, and only dynamic ones work"
    elif dtypes:
        problem = f"its weights are {dtypes.pop()}, which is no fp8 type of {arch}"
    elif blocks != BLOCK:
        problem = f"it has a scale for {f'each block of {blocks}' if blocks else 'a tensor'}, not for {BLOCK}"
    else:
        return
    raise ValueError(f"{problem}; give a plan that leaves it out, or {_DEQUANTIZE}")


def scale_layout(layout: Layout, ranks: int) -> Layout:
    """That of the scales of a weight which is cut by `layout`."""
    usable = [1, *(n for n in range(2, 65) if not any(cdiv(part, n) % GROUP for part in layout.parts))]
    if ranks > 1 and any(cdiv(part, ranks) % GROUP for part in layout.parts):
        raise ValueError(
            f"{' + '.join(map(str, layout.parts))} features among {ranks} ranks would cut a block of {GROUP} "
            f"that shares a scale; use {' or '.join(map(str, usable))} ranks, give a plan that leaves this "
            f"layer out, or {_DEQUANTIZE}"
        )
    parts = layout.parts if ranks > 1 else [sum(layout.parts)]
    return Layout(layout.dim, tuple(cdiv(part, GROUP) for part in parts))


def refuse_training(name: str) -> NoReturn:
    raise TilewireError(
        f"{name} has its weight in fp8, which cannot be trained; call model.requires_grad_(False) and train "
        f"adapters such as LoRA, or {_DEQUANTIZE}"
    )


def refuse_initial_values(name: str) -> NoReturn:
    raise ValueError(f"{name} has its weight in fp8, and no initial values; load a checkpoint")


class WithoutGradient(torch.autograd.Function):
    """The `result` of experts in fp8. A forward pass works in grad mode, and a backward pass is refused."""

    @staticmethod
    def forward(ctx: Any, name: str, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.name = name
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise TilewireError(
            f"{ctx.name} has experts in fp8, through which no gradient passes; to train the layers before "
            f"them give a plan that leaves them out, or {_DEQUANTIZE}"
        )
