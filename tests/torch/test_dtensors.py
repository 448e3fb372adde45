"""A sharded model with torch's own tools: checkpoints, optimizers, FSDP2 and DDP."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import tilewire as tw
from tests.conftest import TEST_WORLD
from tests.torch.models import (
    BATCH,
    TOKENS,
    WIDTH,
    Attention,
    Mlp,
    assert_close,
    process_group,
    random,
    seeded,
)
from tests.torch.test_checks import Between, scale
from tests.torch.test_layers import PLAN, both_ways, check_model, with_twin
from tilewire.nn.layers.mesh import local

pytestmark = pytest.mark.processes

PLAN = PLAN | {"qkv": tw.nn.Packed(1, 1, 1)}


def block():
    return nn.Sequential(Attention(kv_heads=4), Mlp())


def train(model, optimizer, x, clip=nn.utils.clip_grad_norm_):
    model(x).square().mean().backward()
    norm = clip(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, **options)


def assert_same_weights(sharded, model):
    torch.testing.assert_close(tw.nn.full_state_dict(sharded), model.state_dict(), rtol=0, atol=1e-5)


def gradients_of_dtensors(world, folder, sequence_parallel):
    with process_group(world, folder):
        model, sharded = with_twin(world, block(), PLAN, sequence_parallel)
        assert all(type(p) is DTensor for p in (*sharded.parameters(), sharded[1].norm.weight))
        assert [p.shape for p in sharded.parameters()] == [p.shape for p in model.parameters()]
        check_model(world, model, sharded, sequence_parallel)
        assert all(type(p.grad) is DTensor for p in sharded.parameters())
        with torch.inference_mode():
            x = random(world, BATCH, TOKENS, WIDTH)
            assert_close(sharded[1].norm(x), model[1].norm(x))
            if world.rank == 0 and not sequence_parallel:
                assert_close(sharded[1].norm(input=x), model[1].norm(x))


@both_ways
def test_all_parameters_become_dtensors(run, tmp_path, sequence_parallel):
    run(gradients_of_dtensors, tmp_path, sequence_parallel)


class WithScales(Mlp):
    """Autograd hands all of them one tensor as their gradient, or a view of it."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))

    def forward(self, x):
        return super().forward(x) * ((self.a + self.b)[None] + self.a[None] + self.a[None])


def see_gradients(world, folder):
    with process_group(world, folder):
        model, sharded = with_twin(world, nn.Sequential(nn.Linear(WIDTH, 2)), {"0": "colwise"}, False)
        layer, x, seen = sharded[0], random(world, BATCH, WIDTH), []
        seen += torch.autograd.grad(layer(x).sum(), layer.weight)
        layer(x).sum().backward(inputs=[layer.bias])
        assert layer.weight.grad is None
        for register in layer.bias.register_hook, layer.bias.register_post_accumulate_grad_hook:
            with register(seen.append):
                layer.zero_grad()
                layer(x).sum().backward()
        layer.zero_grad()
        for either in model[0], layer:
            (either(x).sum() + either(2 * x).sum()).backward()
        assert [type(grad) for grad in (*seen, layer.weight.grad)] == [DTensor] * 4
        assert_close(layer.weight.grad.full_tensor(), model[0].weight.grad)
        model, sharded = with_twin(world, WithScales(), {"up": "colwise", "down": "rowwise"}, False)
        for _ in range(2):
            check_model(world, model, sharded, False, tokens=1)


def copy_no_gradient(world, folder):
    with process_group(world, folder):
        _, sharded = with_twin(world, nn.Sequential(nn.Linear(WIDTH, 2)), {"0": "colwise"}, False)
        own, addresses = local(sharded[0].weight), []
        own.register_hook(lambda grad: addresses.append(grad.data_ptr()))
        (own * 2).sum().backward()
        assert addresses == [sharded[0].weight.grad.to_local().data_ptr()]


def test_a_gradient_that_nothing_else_holds_is_not_copied(run, tmp_path):
    run(copy_no_gradient, tmp_path)


def test_a_gradient_is_an_ordinary_dtensor_with_memory_of_its_own(run, tmp_path):
    run(see_gradients, tmp_path)


def optimize(world, options):
    model, sharded = with_twin(world, Mlp(), {"up": "colwise", "down": "rowwise"}, False)
    x = random(world, BATCH, 4, WIDTH)
    assert_close(*(train(either, adam(either, **options), x) for either in (sharded, model)))
    assert_same_weights(sharded, model)


def optimize_dtensors(world, folder, options):
    with process_group(world, folder):
        optimize(world, options)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_torchs_clipping_and_optimizers_with_dtensors(run, tmp_path, options):
    run(optimize_dtensors, tmp_path, options)


def optimize_plain_shards(world):
    optimize(world, {})
    _, sharded = with_twin(world, Mlp(), {"up": "colwise", "down": "rowwise"}, False)
    scaler, before = torch.amp.GradScaler(world.device.type), sharded.up.weight.detach().clone()
    scaler.scale(sharded(random(world, BATCH, WIDTH)).sum()).backward()
    sharded.up.weight.grad[0, 0] = torch.inf if world.rank else 0
    scaler.step(adam(sharded))
    assert torch.equal(sharded.up.weight, before)
    with pytest.raises(tw.TilewireError, match="Adafactor would take each rank's shard for a whole tensor"):
        torch.optim.Adafactor(sharded.parameters()).step()
    return dist.is_initialized()


def test_clipping_scaling_and_optimizers_know_plain_shards_and_no_group_is_made(run):
    assert run(optimize_plain_shards) == [False] * 2


def save_or_resume(world, folder, is_saving):
    """The first step is taken before the checkpoint, and the second after it."""
    x = random(world, BATCH, 4, WIDTH)
    model = seeded(world, block())
    with process_group(world, folder):
        sharded = tw.nn.parallelize(copy.deepcopy(model) if is_saving else block().to("meta"), world, PLAN)
        optimizer = adam(sharded if is_saving else sharded.to_empty(device=world.device))
        if is_saving:
            train(sharded, optimizer, x)
        state = dict(zip(("model", "optimizer"), get_state_dict(sharded, optimizer), strict=True))
        if is_saving:
            dcp.save(state, checkpoint_id=folder / "checkpoint")
            return
        dcp.load(state, checkpoint_id=folder / "checkpoint")
        set_state_dict(
            sharded, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(sharded, optimizer, x)
        optimizer = adam(model)
        for _ in range(2):
            train(model, optimizer, x)
        assert_same_weights(sharded, model)


@pytest.mark.slow
def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(run_on, tmp_path):
    run_on(2)(save_or_resume, tmp_path, True)
    run_on(4)(save_or_resume, tmp_path, False)


def save_plain_shards(world, folder):
    model, sharded = with_twin(world, block(), PLAN, False)
    with process_group(world, folder):  # only after sharding
        dcp.save(sharded.state_dict(), checkpoint_id=folder / "checkpoint")
        for loaded in (
            block().to(world.device),
            tw.nn.parallelize(block().to("meta"), world, PLAN).to_empty(device=world.device),
            sharded,
        ):
            dcp.load(state := loaded.state_dict(), checkpoint_id=folder / "checkpoint")
            loaded.load_state_dict(state)
            assert_same_weights(loaded, model)


def test_plain_shards_make_a_right_distributed_checkpoint_too(run, tmp_path):
    run(save_plain_shards, tmp_path)


def as_file(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def read(file):
    return torch.load(io.BytesIO(file))


def load_every_form(world, folder):
    model, plain = with_twin(world, block(), PLAN, False)
    plain_files = world._exchange("files", as_file(plain.state_dict()))
    unmarked = dict(read(plain_files[world.rank]))  # as the first release wrote it
    with process_group(world, folder):
        distributed = tw.nn.parallelize(copy.deepcopy(model), world, PLAN)
        files = world._exchange("files", as_file(distributed.state_dict()))
        for state in model.state_dict(), unmarked, read(files[world.rank]):
            loaded = tw.nn.parallelize(block().to("meta"), world, PLAN)
            loaded.load_state_dict(state, assign=True)
            assert all(type(p) is DTensor for p in loaded.parameters())
            assert_same_weights(loaded, model)
        for either, others in (distributed, files), (distributed, plain_files), (plain, plain_files):
            with pytest.raises(
                RuntimeError, match=f"shard of rank {1 - world.rank} of 2.*each rank's own file"
            ):
                either.load_state_dict(read(others[1 - world.rank]))
    plain.load_state_dict(dict(read(plain_files[0])))
    with pytest.raises(tw.TilewireError, match="has the same shards on all ranks"):
        plain(random(world, BATCH, TOKENS, WIDTH))


def test_whole_and_own_state_dicts_load_and_another_ranks_does_not(run, tmp_path):
    run(load_every_form, tmp_path)


def load_another_ranks_optimizer(world):
    _, sharded = with_twin(world, Mlp(), {"up": "colwise", "down": "rowwise"}, False)
    train(sharded, optimizer := adam(sharded), random(world, BATCH, WIDTH))
    files, resumed = world._exchange("files", as_file(optimizer.state_dict())), adam(sharded)
    resumed.load_state_dict(read(files[world.rank]))
    resumed.step()
    resumed.load_state_dict(read(files[1 - world.rank]))
    with pytest.raises(
        tw.TilewireError, match=f"the state of rank {1 - world.rank} of 2.*a file for each rank"
    ):
        resumed.step()


def test_nor_does_another_ranks_optimizer_state(run):
    run(load_another_ranks_optimizer)


def reset(world):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *Mlp().children()).to(world.device)
    sharded = tw.nn.parallelize(copy.deepcopy(model).to("meta"), world, {"2": "colwise", "3": "rowwise"})
    for either in model, sharded.to_empty(device=world.device):
        torch.manual_seed(1)
        for layer in either.children():
            layer.reset_parameters()
    assert_same_weights(sharded, model)


def reset_both_kinds(world, folder):
    reset(world)
    with process_group(world, folder):
        reset(world)


def test_shards_of_a_meta_model_are_initialised_as_the_whole_one_is(run, tmp_path):
    run(reset_both_kinds, tmp_path)


def wrap_in_ddp(world, folder):
    model, plain = with_twin(world, block(), PLAN, False)
    with process_group(world, folder):
        for sharded in plain, tw.nn.parallelize(copy.deepcopy(model), world, PLAN):
            with pytest.raises(ValueError, match=r"would copy one rank's shards.*device_mesh=mesh\['dp'\]"):
                DistributedDataParallel(sharded)
            assert_same_weights(sharded, model)


def test_ddp_over_the_same_ranks_is_refused_before_it_copies(run, tmp_path):
    run(wrap_in_ddp, tmp_path)


def sum_by_hand(world, folder):
    with process_group(world, folder):
        model, sharded = with_twin(world, Between(scale), {"up": "colwise", "down": "rowwise"}, False)
        sharded.a.register_hook(lambda grad: tw.all_reduce(grad, world))
        check_model(world, model, sharded, False)


def test_a_hook_of_the_users_does_not_sum_a_dtensor_again(run, tmp_path):
    run(sum_by_hand, tmp_path)


def hook_a_whole_parameter(world, folder):
    with process_group(world, folder):
        model, seen = seeded(world, Between(scale)), []
        model.a.register_hook(seen.append)
        model.a.register_post_accumulate_grad_hook(seen.append)
        tw.nn.parallelize(model, world, {"up": "colwise", "down": "rowwise"})
        model(random(world, BATCH, WIDTH)).sum().backward()
        assert len(seen) == 2 and seen[1] is model.a


def test_a_parameter_keeps_its_hooks_as_a_dtensor(run, tmp_path):
    run(hook_a_whole_parameter, tmp_path)


def train_compiled(world, folder):
    torch.compiler.reset()
    with process_group(world, folder):
        model, sharded = with_twin(world, block(), PLAN, True)
        check_model(world, model, torch.compile(sharded, backend="aot_eager", fullgraph=True), True)


@pytest.mark.slow
def test_dtensors_compile(run, tmp_path):
    run(train_compiled, tmp_path)


def train_in_two_dimensions(everyone, folder, how):
    with process_group(everyone, folder):
        mesh = init_device_mesh(everyone.device.type, (2, 2), mesh_dim_names=("dp", "tp"))
        with tw.init(group=mesh["tp"], mode=everyone.mode, **TEST_WORLD) as world:
            model = nn.Sequential(nn.Embedding(9, WIDTH), *block(), nn.Linear(WIDTH, 9))
            model[3].weight = model[0].weight
            plan = PLAN | {"0": "embedding_rowwise", "3": "colwise_gather", "2": "sequence"}
            model, sharded = with_twin(world, model, plan, True)
            if how == "fsdp":
                for part in sharded[1], sharded[2], sharded:
                    wrapped = fully_shard(part, mesh=mesh["dp"])
            else:
                group = (
                    {"device_mesh": mesh["dp"]} if how == "mesh" else {"process_group": mesh.get_group("dp")}
                )
                too_early, wrapped = adam(sharded), DistributedDataParallel(sharded, **group)
                with pytest.raises(tw.TilewireError, match="make the optimizer after it"):
                    too_early.step()
            x = torch.arange(12, device=world.device).view(2, 2, 3) % 9
            optimizers = adam(model), adam(wrapped)
            for clip in nn.utils.clip_grad_norm_, lambda _, most: tw.nn.clip_grad_norm_(sharded, most):
                wanted = train(model, optimizers[0], x.flatten(0, 1))
                assert_close(train(wrapped, optimizers[1], x[mesh["dp"].get_local_rank()], clip), wanted)
            assert_same_weights(sharded, model)
            dcp.save(sharded.state_dict(), checkpoint_id=folder / "checkpoint")
            dcp.load(state := copy.deepcopy(model.state_dict()), checkpoint_id=folder / "checkpoint")
            torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fsdp", "mesh", "group"])
def test_fsdp2_and_ddp_on_another_mesh_dimension(run_on, tmp_path, how):
    run_on(4)(train_in_two_dimensions, tmp_path, how)
