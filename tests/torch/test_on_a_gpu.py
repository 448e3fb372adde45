"""What the other files check in the interpreter, where a GPU takes another path."""

import pytest
import torch
from torch import nn

import tilewire as tw
from benchmarks.architectures import compare, tiny_model
from tests.torch import test_checks, test_sequence, test_transformers
from tests.torch.models import BATCH, MLP_PLAN, WIDTH, Mlp, process_group, random, seeded

pytestmark = pytest.mark.gpu


def compare_own_plan(world, model, sequence_parallel):
    with torch.device("meta"):  # a model records router logits only where one of its class has been built
        type(model)(model.config)
    return compare(world, model, sequence_parallel=sequence_parallel)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3", "deepseek_v3", "gpt_oss", "codegen"])
def test_a_models_own_plan(run, kind, sequence_parallel):
    if not (model := tiny_model(kind)).tp_plan:
        pytest.skip(f"this release of transformers has no plan for {kind}")
    results = run(compare_own_plan, model, sequence_parallel)
    assert [result.verdict for result in results] == ["right"] * 2, results


def test_sequences_of_any_length(run):
    run(test_sequence.any_length, 7)
    run(test_sequence.two_lengths, False)


def test_a_hook_of_the_users_and_a_refusal(run):
    run(test_checks.sum_by_hand, "later")
    run(test_checks.refuse, test_checks.normalise, "would get other numbers")


def drop_with_one_generator(world):
    model = tw.nn.parallelize(nn.Sequential(seeded(world, Mlp()), nn.Dropout()), world, MLP_PLAN)
    with pytest.raises(tw.TilewireError, match="ranks in split mode share one generator"):
        model(random(world, BATCH, WIDTH))


def test_dropout(run, mode):
    if mode == "split":
        run(drop_with_one_generator)
        return
    first, second = run(test_checks.drop, True, False)
    assert torch.equal(first[0].cpu(), second[0].cpu()) and not torch.equal(first[1].cpu(), second[1].cpu())


@pytest.mark.processes
@pytest.mark.parametrize(
    ("how", "options"),
    [
        (test_transformers.initialise_save_and_load, ()),
        (test_transformers.do_so_with_dtensors, ()),
        (test_transformers.adapt_dtensors, (True, False)),
        (test_transformers.recompute_with_dropout, (False,)),
    ],
)
def test_loading_adapting_and_recomputing(run, tmp_path, how, options):
    run(how, tmp_path, *options)


def use_the_backend_alone(world, folder):
    import tilewire.distributed  # noqa: F401

    with process_group(world, folder, "tilewire"):
        for x in torch.ones(3), torch.ones(3, device=world.device):
            torch.distributed.all_reduce(x)
            assert x.tolist() == [1] * 3


def test_the_backend_reaches_gloo_and_nccl(ranks, tmp_path):
    ranks(1, mode="gpu").run(use_the_backend_alone, tmp_path)
