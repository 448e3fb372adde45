import pytest
import torch
from torch import nn

import tilewire as tw
from tests.torch.models import assert_close, random


def compare(world, classes, reduction):
    logits = random(world, 2, 3, classes) * 30
    logits[0, 0, 1:] = -torch.inf  # all of the second rank's classes
    labels = torch.tensor([[0, classes - 1, 7], [classes // 2, 7, 0]], device=world.device)
    columns = slice(*(world.rank * -(-classes // 2) + n for n in (0, -(-classes // 2))))
    own = logits[..., columns].clone().requires_grad_()
    options = {"ignore_index": 7, "reduction": reduction}
    wanted = nn.functional.cross_entropy(logits.requires_grad_().transpose(1, 2), labels, **options)
    got = tw.nn.cross_entropy(own, labels, world, **options)
    (wanted.square().sum() + got.square().sum()).backward()
    assert_close(got, wanted)
    torch.testing.assert_close(own.grad, logits.grad[..., columns], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("classes", "reduction"), [(10, "mean"), (5, "sum"), (5, "none"), (1, "mean")])
def test_the_loss_and_its_gradient_are_those_of_the_whole_vocabulary(run, classes, reduction):
    run(compare, classes, reduction)


def misuse(world):
    logits, labels = random(world, 3, 4), torch.tensor([0, 1, 8])
    with pytest.raises(RuntimeError, match="a label is not in the vocabulary"):
        tw.nn.cross_entropy(logits, labels, world)
    with pytest.raises(ValueError, match=r"got \(3, 4\) and \(2,\)"):
        tw.nn.cross_entropy(logits, labels[:2], world)
    with pytest.raises(TypeError, match="labels must be class indices"):
        tw.nn.cross_entropy(logits, labels.float(), world)
    with pytest.raises(ValueError, match="reduction must be 'mean' or 'sum' or 'none'; got 'avg'"):
        tw.nn.cross_entropy(logits, labels, world, reduction="avg")
    torch.manual_seed(0)
    embedding = tw.nn.parallelize(nn.Sequential(nn.Embedding(8, 4)), world, {"0": "embedding_rowwise"})
    with pytest.raises(RuntimeError, match="a token id is not in the vocabulary"):
        embedding(labels)


@pytest.mark.cpu  # on a GPU a failed assertion ends the process, as with torch's own loss
def test_bad_arguments_are_named(run):
    run(misuse)
