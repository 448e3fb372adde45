"""A causal language model's loss, from each rank's logits for its own tokens."""

from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.compiler import disable

from tilewire import ops
from tilewire.nn.context.attention import Method
from tilewire.nn.context.split import Split
from tilewire.nn.layers.trees import tensors_in


class SplitLoss:
    """The loss function of one forward pass, whose head works on this rank's tokens.

    The gradients of all weights are then summed over the ranks. That is right only if they come through this
    loss or through the decoder's joined outputs, and a model is free to add a term of its own.
    """

    def __init__(self, whole_loss: Any, method: Method, arguments: Any) -> None:
        self._whole_loss, self._method = whole_loss, method
        self._whole = _nodes(arguments)
        self._used: set[Any] = set()

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **options: Any) -> Any:
        """`labels` are those of all tokens."""
        ignored, count = options.get("ignore_index", -100), options.get("num_items_in_batch")
        if (targets := options.get("shift_labels")) is None:
            targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
        split = Split(self._method.world, self._method.layout, targets.shape[-1])
        options |= {
            "shift_labels": split.take(targets.to(logits.device), -1, ignored),
            "num_items_in_batch": (targets != ignored).sum() if count is None else count,
        }
        return self._sum(self._whole_loss(logits, None, *args, **options))

    @disable
    def _sum(self, own: Tensor) -> Tensor:
        loss: Tensor = ops.all_reduce(own, self._method.world)
        self._whole |= _nodes(loss)
        return loss

    @disable
    def note_decoder(self, inputs: Any, joined_outputs: Any) -> None:
        self._used |= _nodes(inputs)
        self._whole |= _nodes(joined_outputs)

    @disable
    def is_bypassed(self, outputs: Any) -> bool:
        """Whether a gradient of the model's `outputs` would reach a weight in another way."""
        seen, pending = set(self._whole), [*self._used, *_nodes(outputs)]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                if not node.next_functions:
                    return True
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return False


def _nodes(tree: Any) -> set[Any]:
    return {get_gradient_edge(x).node for x in tensors_in(tree).values() if x.requires_grad}
