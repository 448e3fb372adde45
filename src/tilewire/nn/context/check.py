"""Finding out whether attention is the only place where a model's tokens meet, and how it reads positions.

The model runs on a few tokens, with a stand-in for attention in which each token sees only itself. A NaN in
one token must then reach no other, whatever the weights are. And as a token is given its position, its result
must not depend on where in the batch it lies. Nothing here communicates.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from tilewire.nn.check.isolation import replaced, restored
from tilewire.nn.check.probes import is_close
from tilewire.nn.context import attention
from tilewire.nn.layers.parameters import thread
from tilewire.nn.layers.trees import tensors_in
from tilewire.runtime import World

TOKENS = 26  # even, and the size of nothing else in a model
_MARKED = 11  # the token that is NaN
_HARMLESS = ("position_ids", "cache_position", *attention.SINKS)  # tensors that attention may be given


class Unsuitable(Exception):
    """`module` does something that would be wrong on some of the tokens."""

    def __init__(self, module: nn.Module, reason: str) -> None:
        self.module, self.reason = module, reason


def some_tokens(decoder: Any, device: torch.device) -> Tensor:
    return (torch.arange(TOKENS, device=device)[None] * 7 + 3) % len(decoder.get_input_embeddings().weight)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with _replaced_in_all(model, "training", False), torch.no_grad():
        yield


@contextmanager
def _replaced_in_all(model: nn.Module, name: str, value: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            if name in vars(module):
                stack.enter_context(replaced(vars(module), name, value))
        yield


class Trial:
    """Forward passes of a decoder on a few tokens. They leave no mark on it."""

    def __init__(self, decoder: nn.Module, forward: Callable[..., Any], world: World) -> None:
        self._decoder, self._forward, self._world = decoder, forward, world

    def require_no_mixing(self) -> None:
        """In the modes that the modules are in now, since a batch norm mixes tokens only in training."""
        decoder = self._decoder
        owners = [m for m in decoder.modules() if not hasattr(m, "rope_type")]  # those see the last position
        buffers = [(m, b) for m in owners for b in m.buffers(recurse=False) if not b.is_inference()]
        versions = [buffer._version for _, buffer in buffers]
        with _following_a_nan(decoder) as spreaders:
            has_spread = _has_spread(self._run(*self._inputs(), has_masks=False))
        if has_spread:
            raise Unsuitable(
                spreaders[0] if spreaders else decoder, "mixes tokens outside the model's attention function"
            )
        for (module, buffer), version in zip(buffers, versions, strict=True):
            if buffer._version != version:
                raise Unsuitable(module, "updates a buffer, and would do so from this rank's tokens alone")

    def require_any_order(self) -> None:
        decoder, (ids, positions) = self._decoder, self._inputs()
        with evaluating(decoder):
            with _Operators(decoder) as varied:
                together = self._run(ids, positions)
            with _Operators(decoder) as alike:
                self._run(torch.ones_like(ids), torch.ones_like(positions))
            if varied.reads != alike.reads:  # each read becomes an all-reduce in the backward pass
                raise Unsuitable(
                    decoder,
                    "reads other weights for other tokens, as a loop over experts does; give it "
                    "experts_implementation='grouped_mm' if it takes that",
                )
            if not is_close(self._run(_in_two(ids), _in_two(positions)), _in_two(together)):
                raise Unsuitable(
                    decoder, "gives a token a result that depends on its neighbours, or on its index"
                )

    def counts_from_zero(self, is_padded: bool) -> bool:
        """Whether a token's index is its position, if the decoder is given none. OPT skips the padding."""
        ids, positions = self._inputs()
        mask = (positions >= TOKENS // 2).long() if is_padded else None
        with evaluating(self._decoder):
            return is_close(self._run(ids, None, mask), self._run(ids, positions, mask))

    def separates_documents(self, rows: tuple[int, ...]) -> bool:
        """Whether its masks do so, where the first of `rows` rows of positions starts again."""
        (ids, positions), half = self._inputs(), TOKENS // 2
        positions = positions.repeat(*rows, 1, 1)
        positions.view(-1, TOKENS)[0] %= half
        with evaluating(self._decoder), self._standing_in(has_masks=True) as stand_in:
            self._forward(input_ids=ids, position_ids=positions, use_cache=False)
        batch, head, query, key = torch.tensor([0, 0, half, half - 1], device=ids.device)
        return not all(is_seen(batch, head, query, key) for is_seen in stand_in.mask_functions)

    def _inputs(self) -> tuple[Tensor, Tensor]:
        device = self._world.device
        return some_tokens(self._decoder, device), torch.arange(TOKENS, device=device)[None]

    def _run(
        self, ids: Tensor, positions: Tensor | None, mask: Tensor | None = None, has_masks: bool = True
    ) -> Tensor:
        mask = torch.ones_like(ids) if mask is None else mask
        with self._standing_in(has_masks):
            output = self._forward(
                input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False
            )
        return cast(Tensor, output[0])

    @contextmanager
    def _standing_in(self, has_masks: bool) -> Iterator["_StandIn"]:
        stand_in = _StandIn(has_masks, self._world.device)
        with (
            torch.no_grad(),
            restored(self._decoder, self._world),
            _replaced_in_all(self._decoder, "gradient_checkpointing", False),
            replaced(vars(thread), "is_in_step", True),
            replaced(vars(attention.thread), "stand_in", stand_in),
        ):
            yield stand_in


class _StandIn:
    def __init__(self, has_masks: bool, device: torch.device) -> None:
        self._has_masks, self._device, self._masks = has_masks, device, list[Tensor | None]()
        self.mask_functions: list[Callable[..., Tensor]] = []

    def mask(self, function: Callable[..., Tensor], batch: int, tokens: int) -> Tensor | None:
        ones = torch.ones(batch, 1, tokens, tokens, dtype=torch.bool, device=self._device)
        self.mask_functions.append(function)
        self._masks.append(ones if self._has_masks else None)
        return self._masks[-1]

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> Tensor:
        if not any(mask is ours for ours in self._masks):
            raise Unsuitable(module, "makes an attention mask of its own")
        for name, value in options.items():
            if isinstance(value, Tensor) and value.ndim and name not in _HARMLESS:
                raise Unsuitable(module, f"gives attention the tensor {name}")
        if k.shape[2] != q.shape[2]:
            raise Unsuitable(module, "attends to other keys than one for each token")
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        score = (q * k + q).mean(-1, keepdim=True)  # rotary positions cancel in the product alone
        return (v * score.tanh().add(1)).to(v.dtype).transpose(1, 2).contiguous()


def _in_two(x: Tensor) -> Tensor:
    """Odd and even tokens, as two sequences."""
    return torch.unflatten(x[0], 0, (-1, 2)).transpose(0, 1).contiguous()


def _has_spread(x: Tensor) -> bool:
    return x.shape[:2] == (1, TOKENS) and int(x.isnan().reshape(TOKENS, -1).any(1).sum()) > 1


@contextmanager
def _following_a_nan(decoder: Any) -> Iterator[list[nn.Module]]:
    """The list gets the modules that give a tensor in which it has spread, from the first."""
    spreaders: list[nn.Module] = []

    def mark(embedding: nn.Module, args: Any, y: Tensor) -> Tensor:
        return y.index_fill(1, torch.tensor([_MARKED], device=y.device), torch.nan)

    def watch(maker: nn.Module, module: nn.Module, *tensors: Any) -> None:
        if any(map(_has_spread, tensors_in(tensors[-1]).values())):
            spreaders.append(maker)

    with ExitStack() as hooks:
        hooks.enter_context(decoder.get_input_embeddings().register_forward_hook(mark))
        for module in decoder.modules():
            hooks.enter_context(module.register_forward_hook(partial(watch, module)))
            for child in module.children():
                hooks.enter_context(child.register_forward_pre_hook(partial(watch, module)))
        yield spreaders


class _Operators(TorchDispatchMode):
    """Notes which weights are read, and refuses arithmetic on tokens' indices: it may matter only far on."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self._decoder, self._indices = decoder, WeakIdKeyDictionary()
        self.reads: list[torch.Size] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        operands = tensors_in(args).values()
        self.reads += [x.shape for x in operands if isinstance(x, nn.Parameter)]
        is_elementwise = torch.Tag.pointwise in func.tags or func.is_view or name == "_to_copy"
        follows = is_elementwise and any(x in self._indices for x in operands)
        if isinstance(result, Tensor) and (follows or (name == "arange" and len(result) == TOKENS)):
            if result.is_floating_point():
                raise Unsuitable(self._decoder, "counts the tokens itself, and not by position_ids")
            if result.dtype != torch.bool:
                self._indices[result] = True
        return result
