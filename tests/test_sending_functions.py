"""`tw.spawn` takes functions and kernels that the ranks cannot import."""

import contextlib
import dataclasses
import functools
import io
import subprocess
import sys

import pytest
import triton
import triton.language as tl

import tilewire as tw

GUARDED = """
import sys, threading, typing
import triton, triton.language as tl
import tilewire as tw

LOCK, SEEN = threading.Lock(), []


def module_state():
    with LOCK:
        return list(SEEN)


def replaced(world):
    return "the one that a rank imports"


if __name__ == "__main__":
    SEEN.append("parent")
    FIRST = tl.constexpr(10)

    class Result(typing.NamedTuple):
        value: float
        seen: list

    @triton.jit
    def greet(inbox, peers, BASE: tl.constexpr = FIRST):
        tl.store(tw.remote(inbox, 1 - tw.rank(peers), peers), BASE + tw.rank(peers))

    def replaced(world):
        inbox = world.zeros(1)
        world.launch(greet, (1,), inbox, world.peers)
        world.barrier()
        return Result(inbox.item(), module_state())

    results = tw.spawn(replaced, 2, mode=sys.argv[1], heap_size=1 << 20)
    assert type(results[0]) is Result
    print(results)
"""


@pytest.mark.slow
def test_what_a_script_defines_under_its_guard(mode, tmp_path):
    (script := tmp_path / "guarded.py").write_text(GUARDED)
    done = subprocess.run([sys.executable, script, mode], capture_output=True, text=True)
    assert done.stdout == "[Result(value=11.0, seen=[]), Result(value=10.0, seen=[])]\n", done.stderr


@pytest.mark.slow
def test_a_packages_main_module(mode, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(
        f"import tilewire as tw\ndef main(world): return world.rank\nprint(tw.spawn(main, 2, mode={mode!r}))"
    )
    done = subprocess.run([sys.executable, "-m", "app"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[0, 1]\n", done.stderr


def test_closures_partials_and_local_kernels(ranks):
    step = tl.constexpr(3)

    @triton.constexpr_function
    def doubled(n):
        return 2 * n

    @triton.jit
    def counted(N: tl.constexpr):
        return tl.arange(0, N) * step

    @triton.autotune([triton.Config({"N": 4})], key=[])
    @triton.heuristics({"FIRST": lambda args: args["first"] + 1})
    @triton.jit(do_not_specialize=["first"])
    def fill(out, first, FIRST: tl.constexpr, N: tl.constexpr):
        tl.store(out + tl.arange(0, N), counted(N) + doubled(FIRST))

    @functools.cache
    def length():
        return 4

    def main(world, first):
        out = world.zeros(length())
        world.launch(fill, (1,), out, first)
        return out.tolist(), list(fill.fn.fn.do_not_specialize)

    assert ranks(2).run(functools.partial(main, first=1)) == [([4, 7, 10, 13], ["first"])] * 2
    assert ranks(2).run(lambda world, kernel: kernel is tw.wait, tw.wait) == [True, True]


def test_local_classes_come_back_as_themselves(ranks):
    @dataclasses.dataclass
    class Pair:
        rank: int

        def shifted(self):
            return self.rank + shift

    class Refusal(Exception):
        pass

    def refuse(world):
        raise Refusal("no")

    shift, method = 1, Pair.shifted
    assert ranks(2).run(lambda world: Pair(Pair(world.rank).shifted())) == [Pair(1), Pair(2)]
    assert Pair.shifted is method
    with pytest.raises(Refusal, match="no"):
        ranks(2).run(refuse)


def test_prints_follow_a_replaced_stream(mode):
    def talk(world):
        for line in range(3000):  # more than a pipe holds
            print("rank", world.rank, "says é" * 5, line)
        print("warned", file=sys.stderr, end="")

    count = 1 if mode == "split" else 2  # threads would mix their words
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        tw.spawn(talk, count, mode=mode, heap_size=1 << 20)
    wanted = [f"rank {rank} {'says é' * 5} {line}" for rank in range(count) for line in range(3000)]
    assert sorted(out.getvalue().splitlines()) == sorted(wanted)
    assert err.getvalue().count("warned") == count
