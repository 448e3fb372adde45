"""What runs around a model's `forward`: it cuts the sequence, and joins the results."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import disable

from tilewire import ops
from tilewire.errors import TilewireError
from tilewire.nn.check.agreement import differing_inputs
from tilewire.nn.check.isolation import replaced, restored
from tilewire.nn.context import attention, check
from tilewire.nn.context.attention import Method, Sequence
from tilewire.nn.context.loss import SplitLoss
from tilewire.nn.context.split import Split
from tilewire.nn.layers.parameters import thread, views_of
from tilewire.nn.layers.replicas import require_same_weights, share_generators
from tilewire.nn.layers.trees import Path, map_tensors, tensors_in
from tilewire.nn.step import dropout

_SEQUENCES = ("input_ids", "inputs_embeds", "position_ids")
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch")  # a model passes them on to its decoder
_CACHES = ("past_key_values", "cache")
_NEFTUNE = "neftune_noise_alpha"


class ContextParallel:
    """The decoder works on this rank's tokens. So does a language model's head, when it is trained.

    Anything else of the model, such as another head or the routers' balancing loss, sees all tokens.
    """

    def __init__(self, model: Any, decoder: Any, method: Method) -> None:
        self.model, self.decoder, self.method, self.world = model, decoder, method, method.world
        self.head: nn.Module | None = None  # if it can work on this rank's tokens
        self._checked: list[nn.Module] = []
        self._checked_modes: set[tuple[bool, ...]] = set()
        self._answers: dict[tuple[str, Any], bool] = {}  # of trials, which are made when a step needs them
        self._loss: SplitLoss | None = None  # while a step leaves the last hidden state in slices
        self._decode = decoder.forward
        self._trial = check.Trial(decoder, self._decode, self.world)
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
        """Before each step. It is checked if a training mode is new, or a module, such as LoRA's."""
        if self.decoder.config._attn_implementation != attention.NAME:
            raise self.refusal(
                self.model, "was given another attention implementation; set it before this call"
            )
        modules = list(self.model.modules())
        modes, is_new = tuple(module.training for module in modules), modules != self._checked
        if not is_new and modes in self._checked_modes:
            return
        if differing_inputs(((), arguments), self.world):
            raise self.refusal(
                self.model,
                "was given different inputs on different ranks; give every rank the same batch, with whole "
                "sequences",
            )
        share_generators(self.world)
        if is_new and self._checked:
            require_same_weights("context_parallel", self.model.named_parameters(), self.world)
        self._checked, self._checked_modes = modules, {modes} if is_new else {modes, *self._checked_modes}
        try:
            self._check(is_new)
        except BaseException:
            self._checked = []
            raise

    def _check(self, is_new: bool) -> None:
        verdict, cause = None, None
        for module in self.decoder.modules():
            vars(module)["_tilewire_attention"] = self.method
        self._sum_gradients(self.decoder, True)
        try:
            self._trial.require_no_mixing()
            if is_new:
                self._trial.require_any_order()
        except check.Unsuitable as found:
            verdict = self._checked.index(found.module), found.reason
        except Exception as error:
            verdict, cause = (0, f"fails on some of the tokens: {type(error).__name__}: {error}"), error
        if first := next(filter(None, self.world._exchange("checking a model", verdict)), None):
            module, reason = self._checked[first[0]], first[1]
            raise self.refusal(module, f"{reason}. tw.nn.parallelize can shard such a model") from cause
        if is_new:
            self._try_the_head()

    def _ask(self, question: Callable[[Any], bool], case: Any) -> bool:
        if (key := (question.__name__, case)) not in self._answers:
            self._answers[key] = question(case)
        return self._answers[key]

    def _try_the_head(self) -> None:
        """A model may compute its loss itself, which would then fail or differ between the ranks."""
        self._keep_the_head_whole()
        head = self.model.get_output_embeddings() if self.model is not self.decoder else None
        if head is None or getattr(self.model.loss_function, "__name__", "") != "ForCausalLMLoss":
            return
        if not {*self.model.parameters()} <= {*self.decoder.parameters(), *head.parameters()}:
            return
        self.head, ids = head, check.some_tokens(self.decoder, self.world.device)
        try:
            with restored(self.model, self.world), check.evaluating(self.model):
                loss = float(self._run_split({"input_ids": ids, "labels": ids}).loss)
        except (ValueError, RuntimeError):
            loss = torch.nan
        if not all(abs(other - loss) <= 1e-6 * abs(loss) for other in self.world._exchange("a loss", loss)):
            self._keep_the_head_whole()

    def _keep_the_head_whole(self) -> None:
        self._sum_gradients(self.head, False)
        self.head = None

    @disable
    def _sum_gradients(self, part: nn.Module | None, is_summed: bool) -> None:
        for module in part.modules() if part is not None else ():
            if module._parameters:
                views_of(module, self.world).summed = frozenset(module._parameters if is_summed else ())

    @disable(recursive=False)
    def run_model(self, arguments: dict[str, Any]) -> Any:
        kept = arguments.get("logits_to_keep", 0)
        has_loss = arguments.get("labels") is not None and type(kept) is int and not kept
        if has_loss and self.model.training and self.head is not None:
            if (output := self._run_split(arguments)) is not None:
                return _as_asked(output, arguments)
            self._keep_the_head_whole()
        return self._forward(**arguments)

    @disable(recursive=False)
    def _run_split(self, arguments: dict[str, Any]) -> Any:
        """The outputs but the logits, or None if their gradients would be wrong."""
        loss = SplitLoss(self.model.loss_function, self.method, arguments)
        try:
            with (
                replaced(vars(self), "_loss", loss),
                replaced(vars(self.model), "_loss_function", loss),
                replaced(vars(thread), "is_in_step", True),
            ):
                output = self._forward(**arguments | {"return_dict": True})
        finally:
            self._sum_gradients(self.decoder.get_input_embeddings(), False)
        kept = {name: value for name, value in output.items() if name != "logits"}
        return None if loss.is_bypassed(kept) else type(output)(**kept)

    @disable(recursive=False)
    def run_decoder(self, arguments: dict[str, Any]) -> Any:
        """A program may call the embedding or the head itself, and does that on all tokens."""
        sequence, own = self._cut(arguments)
        embedding, stays_split = self.decoder.get_input_embeddings(), self._loss is not None
        self._sum_gradients(self.head, stays_split)
        self._sum_gradients(embedding, True)
        with (
            replaced(vars(attention.thread), "sequence", sequence),
            replaced(vars(thread), "is_in_step", True),
            _noise_of_all_tokens(embedding, own["position_ids"].shape[-1] / sequence.split.length),
        ):
            if self.decoder.training and self.world.mode != "split":
                dropout.fork(self.world)
            try:
                output = self._decode(**own)
            finally:
                dropout.join()
                self._sum_gradients(embedding, stays_split)
        output = self._join(output, sequence.split)
        if self._loss:
            self._loss.note_decoder(arguments, {n: x for n, x in output.items() if n != "last_hidden_state"})
        return _as_asked(output, arguments)

    @disable
    def _cut(self, arguments: dict[str, Any]) -> tuple[Sequence, dict[str, Any]]:
        own = {name: x for name, x in arguments.items() if x is not None and name not in _FOR_THE_LOSS}
        tokens: Any = own.get("input_ids", own.get("inputs_embeds"))
        mask = own.pop("attention_mask", None)
        self._require_arguments(own, tokens, mask)
        (batch, length), device = tokens.shape[:2], tokens.device
        if "position_ids" not in own:
            if not self._ask(self._trial.counts_from_zero, mask is not None and not mask.all()):
                raise self.refusal(
                    self.decoder, "makes positions of its own from all tokens; pass position_ids"
                )
            own["position_ids"] = torch.arange(length, device=device)[None]
        rows = tuple(own["position_ids"].shape[:-2])  # multimodal positions have several
        positions = own["position_ids"][(0,) * len(rows)]
        restarts = mask is None and bool((positions.diff() != 1).any())
        is_packed = restarts and self._ask(self._trial.separates_documents, rows)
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
            if path == ("last_hidden_state",) and self._loss:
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


def _noise_of_all_tokens(embedding: nn.Module, share: float) -> AbstractContextManager[None]:
    """NEFTune's hook divides its noise by the root of the number of tokens that it sees."""
    if (alpha := vars(embedding).get(_NEFTUNE)) is None:
        return nullcontext()
    return replaced(vars(embedding), _NEFTUNE, alpha * share**0.5)


def _as_asked(output: Any, arguments: dict[str, Any]) -> Any:
    return output.to_tuple() if arguments.get("return_dict") is False else output


def _by_name(forward: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(forward).parameters, args, strict=False), **kwargs) if args else kwargs


@disable(recursive=False)
def _run_model(state: ContextParallel, /, *args: Any, **kwargs: Any) -> Any:
    state.prepare(arguments := _by_name(state._forward, args, kwargs))
    own = dropout.follow_rank_0(state.world) if state.model.training else {}  # a head may have dropout
    try:
        return state.run_model(arguments)
    finally:
        dropout.stop_following(own)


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
