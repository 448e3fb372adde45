"""What runs around a model's `forward`: it cuts the sequence, and joins the results."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import disable

from tilewire import ops
from tilewire.errors import TilewireError
from tilewire.nn.check.agreement import differing_inputs
from tilewire.nn.check.isolation import replaced
from tilewire.nn.context import attention, check
from tilewire.nn.context.attention import Method, Sequence
from tilewire.nn.context.split import Split
from tilewire.nn.layers.parameters import thread, views_of
from tilewire.nn.layers.replicas import require_same_weights
from tilewire.nn.layers.trees import Path, map_tensors, tensors_in
from tilewire.nn.step import dropout

_SEQUENCES = ("input_ids", "inputs_embeds", "position_ids")
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch")  # a model passes them on to its decoder
_CACHES = ("past_key_values", "cache")


class ContextParallel:
    """The decoder works on this rank's tokens. So does a language model's head, when it is trained.

    Anything else of the model, such as another head or the routers' balancing loss, sees all tokens.
    """

    def __init__(self, model: Any, decoder: Any, method: Method) -> None:
        self.model, self.decoder, self.method, self.world = model, decoder, method, method.world
        self.head: nn.Module | None = None  # if it can work on this rank's tokens
        self._checked: list[nn.Module] = []
        self._keeps_split = False  # the running step leaves the last hidden state in slices
        self._decode = decoder.forward
        _wrap(decoder, _run_decoder, self)
        if model is not decoder:
            self._forward = model.forward
            _wrap(model, _run_model, self)
        for module in decoder.modules():
            if getattr(module, "rope_type", "default") != "default":
                _wrap(module, _run_rotary, self, module.forward)

    def refusal(self, module: nn.Module, reason: str) -> TilewireError:
        name = next((name for name, other in self.model.named_modules() if other is module), "")
        return TilewireError(f"context_parallel: {name or type(module).__name__} {reason}")

    @disable
    def prepare(self, arguments: dict[str, Any]) -> None:
        """Before each step. The first is checked, and so is one after modules were added, such as LoRA's."""
        if self.decoder.config._attn_implementation != attention.NAME:
            raise self.refusal(
                self.model, "was given another attention implementation; set it before this call"
            )
        if (modules := list(self.model.modules())) == self._checked:
            return
        if differing_inputs(((), arguments), self.world):
            raise self.refusal(
                self.model,
                "was given different inputs on different ranks; give every rank the same batch, with whole "
                "sequences",
            )
        if self._checked:
            require_same_weights("context_parallel", self.model.named_parameters(), self.world)
        self._checked = modules
        try:
            self._check()
        except BaseException:
            self._checked = []
            raise

    def _check(self) -> None:
        self.head, verdict, cause = None, None, None
        for module in self.decoder.modules():
            vars(module)["_tilewire_attention"] = self.method
        self._sum_gradients(self.decoder, True)
        try:
            with check.evaluating(self.model), replaced(vars(thread), "is_in_step", True):
                check.require_tokenwise(self.decoder, self._decode, self.world.device)
        except check.Unsuitable as found:
            verdict = self._checked.index(found.module), found.reason
        except Exception as error:
            verdict, cause = (0, f"fails on some of the tokens: {type(error).__name__}: {error}"), error
        if first := next(filter(None, self.world._exchange("checking a model", verdict)), None):
            module, reason = self._checked[first[0]], first[1]
            raise self.refusal(module, f"{reason}. tw.nn.parallelize can shard such a model") from cause
        self._try_the_head()

    def _try_the_head(self) -> None:
        """A model may add a term of its own to the loss, which would then differ between the ranks."""
        head = self.model.get_output_embeddings() if self.model is not self.decoder else None
        if head is None or getattr(self.model.loss_function, "__name__", "") != "ForCausalLMLoss":
            return
        if not {*self.model.parameters()} <= {*self.decoder.parameters(), *head.parameters()}:
            return
        self.head, ids = head, check.some_tokens(self.decoder, self.world.device)
        try:
            with check.evaluating(self.model):
                loss = float(self.run_model({"input_ids": ids, "labels": ids}, keeps_split=True)[0])
        except (ValueError, RuntimeError):  # it computes the loss itself
            loss = torch.nan
        if not all(abs(other - loss) <= 1e-6 * abs(loss) for other in self.world._exchange("a loss", loss)):
            self._sum_gradients(head, False)
            self.head = None

    def _sum_gradients(self, part: nn.Module, is_summed: bool) -> None:
        for module in part.modules():
            if module._parameters:
                views_of(module, self.world).summed = frozenset(module._parameters if is_summed else ())

    @disable(recursive=False)
    def run_model(self, arguments: dict[str, Any], keeps_split: bool) -> Any:
        if self.head is not None:
            self._sum_gradients(self.head, keeps_split)
        if not keeps_split:
            return self._forward(**arguments)
        loss = functools.partial(_loss, self.model.loss_function, self.method)
        with (
            replaced(vars(self), "_keeps_split", True),
            replaced(vars(self.model), "_loss_function", loss),
            replaced(vars(thread), "is_in_step", True),
        ):
            output = self._forward(**arguments | {"return_dict": True})
        output = type(output)(**{name: value for name, value in output.items() if name != "logits"})
        return output if arguments.get("return_dict", True) is not False else output.to_tuple()

    @disable(recursive=False)
    def run_decoder(self, arguments: dict[str, Any]) -> Any:
        sequence, own = self._cut(arguments)
        draws = self.decoder.training and self.world.mode != "split"
        with (
            replaced(vars(attention.thread), "sequence", sequence),
            replaced(vars(thread), "is_in_step", True),
        ):
            if draws:
                dropout.fork(self.world)
            try:
                output = self._decode(**own)
            finally:
                dropout.join()
        output = self._join(output, sequence.split)
        return output if arguments.get("return_dict", True) is not False else output.to_tuple()

    @disable
    def _cut(self, arguments: dict[str, Any]) -> tuple[Sequence, dict[str, Any]]:
        own = {name: x for name, x in arguments.items() if x is not None and name not in _FOR_THE_LOSS}
        tokens: Any = own.get("input_ids", own.get("inputs_embeds"))
        mask = own.pop("attention_mask", None)
        self._require_arguments(own, tokens, mask)
        (batch, length), device = tokens.shape[:2], tokens.device
        positions = own.setdefault("position_ids", torch.arange(length, device=device)[None])
        is_packed = mask is None and positions.ndim == 2 and bool((positions.diff() != 1).any())
        split = Split(self.world, self.method.layout, length)
        own |= {n: split.take(own[n], 1 if n == "inputs_embeds" else -1) for n in _SEQUENCES if n in own}
        # Without a mask, `transformers` would take a rank's two chunks for packed sequences.
        mask = torch.ones(batch, length, dtype=torch.long, device=device) if mask is None else mask
        sequence = Sequence(split, positions.expand(batch, -1) if is_packed else None)
        return sequence, own | {"attention_mask": mask, "use_cache": False, "return_dict": True}

    def _require_arguments(self, given: dict[str, Any], tokens: Any, mask: Any) -> None:
        if tokens is None:
            raise ValueError("context_parallel: the model needs input_ids or inputs_embeds")
        if given.get("use_cache") or any(name in given for name in _CACHES):
            raise self.refusal(self.model, "keeps no cache of keys and values; pass use_cache=False")
        if given.get("output_attentions"):
            raise self.refusal(self.model, "gives no attention weights; leave out output_attentions")
        if mask is not None and getattr(mask, "shape", None) != tokens.shape[:2]:
            raise self.refusal(self.model, f"takes only an attention_mask of shape {tuple(tokens.shape[:2])}")
        if "position_ids" in given and given["position_ids"].shape[-1] != tokens.shape[1]:
            raise self.refusal(self.model, f"needs position_ids for all {tokens.shape[1]} tokens")
        if others := [name for name, value in given.items() if name not in _SEQUENCES and tensors_in(value)]:
            raise self.refusal(
                self.model,
                f"cannot split the argument {others[0]}; leave it out, and mark packed sequences by "
                "position_ids alone",
            )

    @disable
    def _join(self, output: Any, split: Split) -> Any:
        batch, tokens = output[0].shape[:2]

        def joined(path: Path, x: Tensor) -> Tensor:
            if path == ("last_hidden_state",) and self._keeps_split:
                return x
            if path[0] in ("last_hidden_state", "hidden_states", "router_logits"):
                if x.shape[:2] == (batch, tokens) and x.ndim > 2:
                    return split.join(x, 1).contiguous()
                if x.ndim == 2 and len(x) == batch * tokens:
                    return split.join(x.unflatten(0, (batch, tokens)), 1).flatten(0, 1)
            raise self.refusal(
                self.decoder, f"gives {path[0]}, which cannot be joined from the ranks' tokens"
            )

        return type(output)(**map_tensors(joined, dict(output)))


def _wrap(module: nn.Module, wrapper: Callable[..., Any], *arguments: Any) -> None:
    module.forward = functools.update_wrapper(functools.partial(wrapper, *arguments), module.forward)


def _by_name(forward: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(forward).parameters, args, strict=False), **kwargs) if args else kwargs


@disable(recursive=False)
def _run_model(state: ContextParallel, /, *args: Any, **kwargs: Any) -> Any:
    state.prepare(arguments := _by_name(state._forward, args, kwargs))
    has_loss = (
        arguments.get("labels") is not None
        and type(kept := arguments.get("logits_to_keep", 0)) is int
        and not kept
    )
    return state.run_model(arguments, has_loss and state.model.training and state.head is not None)


@disable(recursive=False)
def _run_decoder(state: ContextParallel, /, *args: Any, **kwargs: Any) -> Any:
    state.prepare(arguments := _by_name(state._decode, args, kwargs))
    return state.run_decoder(arguments)


def _run_rotary(
    state: ContextParallel, forward: Any, /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Its frequencies may depend on the largest position of all, so it is given that one too."""
    if attention.thread.stand_in:
        return forward(x, position_ids, *args, **kwargs)
    last = ops.all_reduce(position_ids.amax(-1, keepdim=True), state.world, op="max")
    result = forward(x, torch.cat([position_ids, last], -1), *args, **kwargs)
    return map_tensors(lambda _, y: y[..., :-1, :], result)


def _loss(
    whole_loss: Any, method: Method, /, logits: Tensor, labels: Tensor, *args: Any, **options: Any
) -> Any:
    """A causal language model's, from this rank's logits and the labels of all tokens."""
    ignored, count = options.get("ignore_index", -100), options.get("num_items_in_batch")
    if (targets := options.get("shift_labels")) is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    own = Split(method.world, method.layout, targets.shape[-1]).take(targets.to(logits.device), -1, ignored)
    options |= {
        "shift_labels": own,
        "num_items_in_batch": (targets != ignored).sum() if count is None else count,
    }
    return ops.all_reduce(whole_loss(logits, None, *args, **options), method.world)
