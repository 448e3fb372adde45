"""One rank's attention, by the fastest kernel that torch has for it.

`scaled_dot_product_attention` gives no log-sum-exp, and prefers a flash kernel that runs at half of cuDNN's
speed on Hopper. So the kernels behind it are called directly. All tensors are (batch, heads, tokens, D).
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.library import custom_op
from torch.nn.functional import pad

from tilewire.kernels.chunks import padded
from tilewire.kernels.local_merge import tilewire_local_merge
from tilewire.ops.op import cdiv
from tilewire.runtime import World

HEAD_MULTIPLE = 8  # the kernels take a D that is a multiple of this, and the same for keys and values

_aten: Any = torch.ops.aten
_WIDEST_CUDNN_HEAD = 128  # for which every release has a backward pass
_EFFICIENT_LSE_MULTIPLE = 1 if torch.version.hip else 32
_MERGED_AT_ONCE = 4096  # elements, by one program

Gradients = tuple[Tensor, Tensor, Tensor]


class Attended(NamedTuple):
    """Attention over some keys, and its fp32 log-sum-exps (batch, heads, tokens)."""

    out: Tensor
    lse: Tensor


class Kernel(NamedTuple):
    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any]


def _no_seeds(q: Tensor, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
    """A backward pass takes the state of its dropout, and reads none of it when there was no dropout."""
    return q.new_empty(2, dtype=dtype), q.new_empty((), dtype=dtype)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Any:
    return _aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)


def _cudnn_backward(grad: Tensor, qkv: Gradients, whole: Attended, causal: bool, scale: float) -> Any:
    saved, lengths = (whole.out, whole.lse[..., None], *_no_seeds(grad)), (qkv[0].shape[2], qkv[1].shape[2])
    return _aten._scaled_dot_product_cudnn_attention_backward(
        grad, *qkv, *saved, None, None, None, *lengths, 0.0, causal, scale=scale
    )


def _flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Any:
    return _aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)


def _flash_backward(grad: Tensor, qkv: Gradients, whole: Attended, causal: bool, scale: float) -> Any:
    lengths, seeds = (qkv[0].shape[2], qkv[1].shape[2]), _no_seeds(grad, torch.uint64)
    return _aten._scaled_dot_product_flash_attention_backward(
        grad, *qkv, *whole, None, None, *lengths, 0.0, causal, *seeds, scale=scale
    )


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _efficient(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Any:
    """It takes fp32, but no grouped keys, and pads its log-sum-exps."""
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    out, lse, *_ = _aten._scaled_dot_product_efficient_attention(
        q, k, v, None, True, 0.0, causal, scale=scale
    )
    return out, lse[..., : q.shape[2]]


def _efficient_backward(grad: Tensor, qkv: Gradients, whole: Attended, causal: bool, scale: float) -> Any:
    q, k, v = qkv
    out = whole.out.transpose(1, 2).contiguous().transpose(1, 2)  # as its forward pass lays it out
    lse = pad(whole.lse, (0, -q.shape[2] % _EFFICIENT_LSE_MULTIPLE), value=torch.inf)
    inputs, wanted = (q, _for_each_head(k, q), _for_each_head(v, q), None), [True, True, True, False]
    grad_q, *by_head, _ = _aten._scaled_dot_product_efficient_attention_backward(
        grad, *inputs, out, lse, *_no_seeds(q), 0.0, wanted, causal, scale=scale
    )
    return grad_q, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in by_head)


def _cpu(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Any:
    return _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)


def _cpu_backward(grad: Tensor, qkv: Gradients, whole: Attended, causal: bool, scale: float) -> Any:
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, *qkv, *whole, 0.0, causal, scale=scale
    )


def kernels_for(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Iterator[Kernel]:
    """From the fastest. torch's checks heed `sdpa_kernel` and `use_deterministic_algorithms`."""
    if q.is_cpu:
        yield Kernel("cpu", _cpu, _cpu_backward)
        return
    call = cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
    suits_cudnn = q.shape[-1] <= _WIDEST_CUDNN_HEAD and min(q.shape[2], k.shape[2]) > 1
    hopper_or_later = not torch.version.hip and torch.cuda.get_device_capability(q.device) >= (9, 0)
    if suits_cudnn and hopper_or_later and cuda.can_use_cudnn_attention(call):
        yield Kernel("cudnn", _cudnn, _cudnn_backward)
    if cuda.can_use_flash_attention(call):
        yield Kernel("flash", _flash, _flash_backward)
    else:
        yield Kernel("efficient", _efficient, _efficient_backward)


def _dense(x: Tensor) -> Tensor:
    """The kernels assume 16-byte alignment, and torch keeps cuDNN's plans by only some of their strides."""
    x = x.resolve_neg().contiguous()
    return x.clone() if x.data_ptr() % 16 else x.view(-1).view(x.shape)


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Attended:
    q, k, v = map(_dense, (q, k, v))
    out, lse, *_ = next(kernels_for(q, k, v, causal)).forward(q, k, v, causal, scale)
    return Attended(out.contiguous(), lse.reshape(q.shape[:-1]).contiguous())


def gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, whole: Attended, causal: bool, scale: float
) -> Gradients:
    """What these keys add to the gradients, where `whole` is the queries' attention over all keys."""
    grad, q, k, v, out, lse = map(_dense, (grad, q, k, v, *whole))
    backward = next(kernels_for(q, k, v, causal)).backward
    grad_q, grad_k, grad_v = backward(grad, (q, k, v), Attended(out, lse), causal, scale)
    return grad_q.contiguous(), grad_k.contiguous(), grad_v.contiguous()


def merge(world: World, first: Attended, second: Attended, out: Tensor) -> Attended:
    """Attention over the keys of both. `second` may have only the last queries. `out` may be `first.out`."""
    (*_, tokens, width), rows = out.shape, first.lse.numel()
    merged, at_once = Attended(out, torch.empty_like(first.lse)), max(1, _MERGED_AT_ONCE // padded(width))
    args = (*merged, *first, *second, rows, tokens, tokens - second.out.shape[2])
    launch(world, tilewire_local_merge, cdiv(rows, at_once), args, {"WIDTH": width, "ROWS": at_once})
    return merged


def launch(
    world: World, kernel: Any, programs: int, args: tuple[Any, ...], constants: dict[str, int]
) -> None:
    """A kernel that ranks need not launch together."""
    if world.mode == "split":  # threads must take turns to load it
        world._device.load_user_kernel(kernel, (programs,), args, constants)
    kernel[(programs,)](*args, **constants)


def blank_result(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


def differentiable(forward: Any, backward: Any) -> None:
    """Of operators `(q, k, v, *options) -> (out, lse)` and `(grad, q, k, v, out, lse, *options) -> grads`."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:3], *output)
        ctx.mark_non_differentiable(output[1])
        ctx.options = inputs[3:]

    def differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
        return *backward(grad, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options)

    forward.register_fake(blank_result)
    backward.register_fake(lambda grad, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))
    forward.register_autograd(differentiate, setup_context=keep)


@custom_op("tilewire::local_attention", mutates_args=())
def local_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = attend(q, k, v, causal, scale)
    return out, lse


@custom_op("tilewire::local_attention_backward", mutates_args=())
def _local_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    return gradients(grad, q, k, v, Attended(out, lse), causal, scale)


differentiable(local_attention, _local_attention_backward)
