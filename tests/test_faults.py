"""Every fault ends every rank with an error that explains it. The tests' own timeout catches a hang."""

import os
import pickle
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw
from tests.compiling import EVERY_ALGORITHM
from tests.test_language import pass_right_in_a_loop, passed_right
from tilewire.language import layout
from tilewire.runtime.control.node import Control
from tilewire.runtime.control.shm_store import ShmStore, create_shm_store
from tilewire.runtime.control.watchdog import _is_running
from tilewire.runtime.memory import peer_table

NEVER = 10_000  # seconds: a test that relied on this timeout would hang


@pytest.fixture
def spawn(mode):
    def run(fn, *args, ranks=2, timeout=NEVER, **options):
        return tw.spawn(fn, ranks, args=args, mode=mode, heap_size=1 << 20, timeout=timeout, **options)

    return run


@triton.jit
def wait_for_nobody(flags, peers):
    if tw.rank(peers) == 1:
        tw.wait(flags + 2 + tl.program_id(0), 5 + 2 * tl.program_id(0), peers)


def stall(world):
    world.zeros(3)
    flags = world.full((4,), 5, dtype=torch.int32)
    world.launch(wait_for_nobody, (2,), flags, world.peers)


def stall_and_meet(world):
    stall(world)
    world.barrier()


def stall_and_ignore(world):
    try:
        stall_and_meet(world)
    except tw.WaitTimeout:
        return "fine"


def stall_and_exit(world):
    stall_and_ignore(world)
    sys.exit(0)


def stall_and_never_ask(world):
    stall(world)
    time.sleep(NEVER)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", [stall, stall_and_meet, stall_and_ignore, stall_and_exit, stall_and_never_ask]
)
def test_a_signal_that_never_comes(spawn, job):
    where = r"index 3 of allocation 2, full\(\(4,\), dtype=torch.int32\) at test_faults.py:\d+"
    with pytest.raises(
        tw.WaitTimeout, match=rf"rank 1, program 1 gave up after 1.5 s waiting on {where}: wanted 7, saw 5"
    ):
        spawn(job, timeout=1.5)


@pytest.mark.cpu
def test_a_timeout_says_where_the_other_ranks_are(spawn):
    with pytest.raises(tw.WaitTimeout, match=r"saw 5; rank 0 had gone on to barrier\(\)"):
        spawn(stall_and_meet, timeout=1.5)


def call(world, operation, algorithm, rows=16):
    x = torch.ones(rows, 16, dtype=torch.bfloat16, device=world.device)
    operands = {"all_reduce_rms_norm": (x, x, x[0]), "merge_attention": (x, x[:, 0].float())}.get(
        operation, (x, x[:16]) if "matmul" in operation else (x,)
    )
    config = tw.Config(block_m=32, block_n=32, block_k=32, group_m=2, gemm_sms=2)
    result = getattr(tw, operation)(*operands, world, algorithm=algorithm, config=config)
    return result[0] if isinstance(result, tuple) else result


def is_poisoned(result):
    return bool(result.cpu().isnan().all())


def provoke(world, mismatched_call):
    """The call's result and the fault's message. Then clear the fault, as starting a world takes long."""
    control = world._control
    world.barrier()
    control.raise_if_failed = lambda: None  # a host that has run ahead has not seen the abort flag yet
    result = mismatched_call()
    world._device.synchronize()
    control.exchange("a fault", None)
    fault = control.fault()
    control.delivered = True
    control.exchange("a fault", None)
    control.shm.abort_flag[0] = control.shm.reports[world.rank, layout.FAULT.value] = 0
    world._table[layout.FAULTED.value] = 0
    control.exchange("a fault", None)
    del control.raise_if_failed
    assert isinstance(fault, tw.MismatchError), fault
    return result, str(fault)


def test_what_a_kernel_finds_after_a_hosts_failure_does_not_hide_that():
    control = Control(ShmStore(create_shm_store(1), 0, 1), timeout=1)
    control.fail(tw.RankFailure("node 1 died"))
    control.shm.reports[0, layout.FAULT.value] = layout.NODES_DIFFER.value
    with pytest.raises(tw.RankFailure, match=r"^node 1 died$"):
        control.raise_if_failed()


def warm_mismatch(world, operation, algorithm):
    for rows in (16, 32):
        assert not is_poisoned(call(world, operation, algorithm, rows))
    result, message = provoke(world, lambda: call(world, operation, algorithm, 16 * (world.rank + 1)))
    return is_poisoned(result), message


@pytest.mark.parametrize(("operation", "algorithm"), EVERY_ALGORITHM)
def test_warm_calls_with_different_shapes_give_no_plausible_data(ranks, operation, algorithm):
    for poisoned, message in ranks(2, timeout=NEVER).run(warm_mismatch, operation, algorithm):
        assert poisoned
        assert re.search(rf"rank 0: {operation}\(\(16, 16\).*\n.*rank 1: {operation}\(\(32, 16\)", message)


def mismatch_into_the_heap(world):
    """The collective finds it at once, and the GEMM has long to go."""
    depth = 64 if world.mode == "cpu" else 1 << 16
    a = torch.ones(512, depth, dtype=torch.bfloat16, device=world.device)
    out = world.empty(512, 64, dtype=a.dtype)

    def multiply(rows):
        return tw.matmul_all_reduce(a[:rows], a[:64].T, world, out=out[:rows], algorithm="two_shot")

    for rows in (256, 512):
        assert multiply(rows).cpu().eq(2 * depth).all()
    return is_poisoned(provoke(world, lambda: multiply(256 * (world.rank + 1)))[0])


def test_a_gemm_does_not_write_over_the_poison_in_a_symmetric_output(ranks):
    assert ranks(2, timeout=NEVER).run(mismatch_into_the_heap) == [True] * 2


SIDES = {
    "operation": (("all_reduce", {}), ("all_gather", {}), r"all_reduce\(.*\n.*all_gather\("),
    "type": (("all_reduce", {}), ("all_reduce", {"dtype": torch.int32}), r"float32.*\n.*int32"),
    "algorithm": (("all_reduce", {"algorithm": "ring"}), ("all_reduce", {}), r"'ring'\n.*'low_latency'"),
    "op": (("all_reduce", {}), ("all_reduce", {"op": "max"}), r"op='sum'.*\n.*op='max'"),
    "dim": (("all_gather", {}), ("all_gather", {"dim": 1}), r"dim=0.*\n.*dim=1"),
    "src": (("broadcast", {}), ("broadcast", {"src": 1}), r"src=0.*\n.*src=1"),
    "emptiness": (("all_reduce", {}), ("all_reduce", {"rows": 0}), r"\(4, 4\).*\n.*\(0, 4\)"),
}


def different_calls(world, sides, recover):
    def make(operation, options):
        options = dict(options)
        x = torch.ones(
            options.pop("rows", 4), 4, dtype=options.pop("dtype", torch.float32), device=world.device
        )
        getattr(tw, operation)(x, world, **options)

    for side in sides:
        make(*side)
    if recover:
        return provoke(world, lambda: make(*sides[world.rank]))[1]
    return make(*sides[world.rank])


@pytest.mark.parametrize("difference", SIDES)
def test_warm_calls_that_differ(ranks, difference):
    *sides, wanted = SIDES[difference]
    assert all(re.search(wanted, got) for got in ranks(2, timeout=NEVER).run(different_calls, sides, True))


def test_a_mismatch_ends_the_job(spawn):
    *sides, message = SIDES["operation"]
    with pytest.raises(tw.MismatchError, match=message):
        spawn(different_calls, sides, False)


def rank_one_is_too_late(world, folder):
    call(world, "all_reduce", "two_shot")
    world.barrier()
    if world.rank == 1:
        if world.mode == "split":  # its thread must still come to the launch's meetings
            world._launcher.thread_barrier()
            world._launcher.thread_barrier()
        time.sleep(NEVER)
    (folder / "poisoned").write_text(str(is_poisoned(call(world, "all_reduce", "two_shot"))))
    call(world, "all_reduce", "two_shot")


def test_a_timed_out_operation_poisons_its_output_and_the_next_call_raises(spawn, tmp_path):
    with pytest.raises(
        tw.WaitTimeout, match=r"rank 0, program \d+ .* waiting on rank 1 to begin the operation"
    ):
        spawn(rank_one_is_too_late, tmp_path, timeout=3)
    assert (tmp_path / "poisoned").read_text() == "True"


def barrier_against_operation(world):
    x = torch.ones(4, device=world.device)
    if world.rank == 0:
        tw.all_reduce(x, world)
    world.barrier()


def test_an_operation_against_a_barrier(spawn):
    with pytest.raises(tw.MismatchError, match=r"rank 0: (all_reduce|an operation).*\n.*rank 1: barrier"):
        spawn(barrier_against_operation)


def allocate(world, requests):
    for size, dtype in requests[world.rank]:
        world.zeros(size, dtype=dtype)


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([[(4, torch.int8)], [(5, torch.int8)]], r"rank 0: zeros\(\(4,\).*\n.*rank 1: zeros\(\(5,\)"),
        ([[(4, torch.int8)], [(4, torch.uint8)]], r"rank 0: .*torch.int8.*\n.*rank 1: .*torch.uint8"),
        (
            [[(4, None), (8, None)], [(8, None), (4, None)]],
            r"rank 0: zeros\(\(4,\).*\n.*rank 1: zeros\(\(8,\)",
        ),
    ],
    ids=["sizes", "types", "order"],
)
def test_allocations_that_differ(spawn, requests, message):
    with pytest.raises(tw.MismatchError, match=message):
        spawn(allocate, requests)


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def misbehave(world, how, others_wait_in, folder):
    (folder / str(os.getpid())).touch()
    x = torch.ones(4, device=world.device)
    tw.all_reduce(x, world)
    world.barrier()
    if world.rank == 1:
        if how == "raise":
            raise Picky("salt", "pepper")
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        {"exit": sys.exit, "_exit": os._exit, "return": int}[how](0)
    elif others_wait_in == "a kernel":
        tw.all_reduce(x, world).cpu()
    elif others_wait_in == "a barrier":
        world.barrier()
    else:
        time.sleep(NEVER)


def survivors(folder):
    return [path.name for path in folder.iterdir() if _is_running(int(path.name))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "others_wait_in", "kind", "message"),
    [
        ("raise", "a kernel", Picky, "salt and pepper"),
        ("raise", "their own code", Picky, "salt and pepper"),
        ("kill", "a kernel", tw.RankFailure, r"ranks? (0, )?1.* was killed by SIGKILL"),
        ("kill", "a barrier", tw.RankFailure, r"ranks? (0, )?1.* was killed by SIGKILL"),
        ("exit", "a barrier", tw.RankFailure, "rank 1 raised SystemExit"),
        ("_exit", "a barrier", tw.RankFailure, r"ranks? (0, )?1.* exited early, with status 0"),
        ("return", "a kernel", tw.RankFailure, "rank 1 finished early"),
        ("return", "a barrier", tw.RankFailure, "rank 1 finished early"),
    ],
)
def test_a_rank_that_fails_ends_the_others_whatever_the_timeout(
    spawn, tmp_path, how, others_wait_in, kind, message
):
    with pytest.raises(kind, match=message) as raised:
        spawn(misbehave, how, others_wait_in, tmp_path, ranks=3)
    assert survivors(tmp_path) == []
    if how == "raise":
        assert "rank 1" in raised.value.__notes__[0]
        assert 'raise Picky("salt", "pepper")' in str(raised.value.__cause__)


def end_oddly(world, how):
    if how == "signal":
        os.kill(os.getpid(), signal.SIGRTMIN + 1)
    if how == "error":
        raise KeyError("no such", world)
    sys.stdout.close()
    return (lambda: 0) if how == "result" else how


@pytest.mark.cpu
def test_odd_ends_keep_their_cause(spawn):
    assert spawn(end_oddly, "quietly", ranks=1) == ["quietly"]
    for how, kind, message in [
        ("signal", tw.RankFailure, r"killed by signal \d+"),
        ("error", KeyError, "no such"),
        ("result", (AttributeError, pickle.PicklingError), "result must be pickled"),
    ]:
        with pytest.raises(kind, match=message):
            spawn(end_oddly, how, ranks=1)


def test_a_new_world_works_after_a_fault(spawn, tmp_path):
    with pytest.raises(tw.RankFailure):
        spawn(misbehave, "kill", "a kernel", tmp_path)
    assert [got for got, _ in spawn(pass_right_in_a_loop)] == passed_right(2)


def late_for_a_barrier(world):
    time.sleep(NEVER * (world.rank == 2))
    world.barrier()


def test_a_host_wait_times_out_and_names_who_is_missing(spawn):
    with pytest.raises(tw.WaitTimeout, match=r"waited 0.5 s in barrier\(\), which rank 2 did not reach"):
        spawn(late_for_a_barrier, ranks=3, timeout=0.5)


def slow_to_finish(world):
    time.sleep(2 * world.rank)
    return world.rank


def test_the_timeout_is_not_for_the_job(spawn):
    assert spawn(slow_to_finish, timeout=0.5) == [0, 1]


def spin_for_ever(world, folder):
    if world.mode != "cpu":  # where a launch returns, say that we are here once the kernel spins
        stall(world)
    (Path(folder) / str(os.getpid())).touch()
    stall_and_meet(world)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_do_not_outlive_their_parent(mode, tmp_path, signal_number):
    program = (
        "import signal, tilewire as tw; from tests.test_faults import spin_for_ever;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"tw.spawn(spin_for_ever, 2, args=({str(tmp_path)!r},), mode={mode!r},"
        f" heap_size=1 << 20, timeout={NEVER})"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[1]) as parent:
        while len(survivors(tmp_path)) < (1 if mode == "split" else 2):
            assert parent.poll() is None
            time.sleep(0.05)
        parent.send_signal(signal_number)
        assert parent.wait() != 0
    while survivors(tmp_path):
        time.sleep(0.05)


def without_peer_access(world):
    """As where the driver maps a peer's memory, but writes to it go nowhere."""
    device = world._device
    device.heaps = [
        heap if peer == world.rank else torch.zeros_like(heap) for peer, heap in enumerate(device.heaps)
    ]
    peer_table.prove_peer_access(device, world._control, world._heap._regions)


def test_the_peer_test_points_to_the_host_link(spawn):
    with pytest.raises(tw.TilewireError, match=r'no working peer access; use link="host"'):
        spawn(without_peer_access)
