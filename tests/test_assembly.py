"""What no run on one card can show: every kernel compiles for each target, to the right instructions."""

import functools
import importlib
import pkgutil
import re
import subprocess

import pytest
import torch
from triton.backends.nvidia.compiler import get_ptxas

import tilewire as tw
from tests.compiling import (
    EVERY_ALGORITHM,
    TARGETS,
    absent_world,
    call,
    call_moe,
    call_scaled,
    compile_loaded,
    compiling_for,
)
from tests.test_language import pass_right, tell_everyone
from tilewire import kernels as _kernels
from tilewire.kernels import internode
from tilewire.kernels.local_merge import tilewire_local_merge
from tilewire.kernels.quantize import tilewire_quantize
from tilewire.ops.fp8 import fp8_types
from tilewire.ops.matmul.beside_copies import matmul_beside_copies
from tilewire.runtime import user_kernels
from tilewire.runtime.measure import link_probe, timer, trace
from tilewire.runtime.memory.peer_table import as_counted

pytestmark = [pytest.mark.cpu, pytest.mark.compiles, pytest.mark.slow, pytest.mark.timeout(900)]

# CI leaves the other targets out when it repeats the tests on the oldest Triton.
ARCHES = [
    arch if arch == "sm_90" else pytest.param(arch, marks=pytest.mark.other_targets) for arch in TARGETS
]


def blank(dtype, *shape):
    return torch.empty(shape or 1, dtype=dtype, device="meta")


@functools.cache
def shipped(arch):
    world = absent_world(arch, size=4 if arch == "sm_90" else 2)
    for operation, algorithm in EVERY_ALGORITHM:
        call(world, operation, algorithm)
    for tokens, algorithm in [(1, "sequential"), (16384, "sequential"), (4096, "overlapped")]:
        call_moe(world, tokens, algorithm)
    call_moe(world, replicated=True)
    for fp8 in fp8_types(arch)[:1]:
        rows = blank(torch.bfloat16, 4096, 4096)
        call_moe(world, scaled=True)
        tw.all_reduce(rows, world, compress=fp8)
        tw.all_reduce_rms_norm(rows, rows, rows[0], world, quantize=fp8, group=128)
    matmul_beside_copies(blank(torch.bfloat16, 4096, 8192).T, blank(torch.bfloat16, 4096, 8192), world)
    if arch != "sm_90":  # one variant of each kernel, and every one of the GEMM
        variants = {
            key if key[0].__name__.startswith("tilewire_gemm") else key[0]: key for key in world.loaded
        }
        world.loaded = {key: world.loaded[key] for key in variants.values()}
    with compiling_for(arch):  # attention launches it between torch's kernels
        halves, lse = blank(torch.bfloat16), blank(torch.float32)
        merge = tilewire_local_merge.warmup(
            lse, lse, *[halves, lse] * 2, 1, 1, 0, WIDTH=128, ROWS=32, grid=(1,)
        )
    return [*compile_loaded(world), merge]


@functools.cache
def menu():
    """The GEMM with every tile that a token count can bring."""
    world = absent_world("sm_90", size=1, warms_up=True)
    for n in (1280, 1536, 8192):
        tw.matmul_all_reduce(
            blank(torch.bfloat16, 1, 4096), blank(torch.bfloat16, n, 4096).T, world, algorithm="sequential"
        )
    return compile_loaded(world)


@functools.cache
def users(arch):
    floats, flags, peers = blank(torch.float32), blank(torch.int32), as_counted(blank(torch.int64))
    with compiling_for(arch):
        return [
            pass_right.warmup(floats, floats, flags, peers, N=1024, grid=(1,)),
            *(tell_everyone.warmup(flags, flags, flags, peers, ADD=add, grid=(1,)) for add in (False, True)),
        ]


def named(*parts):
    kernels = [kernel for kernel in shipped("sm_90") if any(part in kernel.name for part in parts)]
    assert kernels
    return kernels


def talking_to_peers():
    return named(
        "all_reduce",
        "scatter",
        "gather",
        "all_to_all",
        "broadcast",
        "fused",
        "moe",
        "merge_attention",
        "compressed",
    )


def gemms_beside_a_collective():
    return named("gemm_producer", "gemm_consumer")


def instructions(kernel):
    return re.findall(r"\b(?:ld|st|atom|red|bar|barrier|fence|cp|wgmma)\.[\w.:]+", kernel.asm["ptx"])


@pytest.mark.parametrize("arch", ARCHES)
def test_every_kernel_compiles(arch):
    modules = [
        importlib.import_module(m.name) for m in pkgutil.walk_packages(_kernels.__path__, "tilewire.kernels.")
    ]
    written = {name for module in modules for name in vars(module) if name.startswith("tilewire_")}
    peers = blank(torch.int64)
    with compiling_for(arch):
        unplanned = [
            internode.tilewire_compare_nodes.warmup(
                blank(torch.int32), 1, peers, 3, 4, grid=(1,), num_warps=1
            ),
            internode.tilewire_poison_after_fault.warmup(blank(torch.uint8), 1, peers, grid=(1,)),
        ]
        for dtype in fp8_types(arch):
            tensors = blank(torch.bfloat16), blank(dtype), blank(torch.float32)
            quantize = tilewire_quantize.warmup(*tensors, 3, 4096, 128, 32, 128, "both", False, grid=(1,))
            unplanned.append(quantize)
    written = {name for name in written if fp8_types(arch) or not re.search("quantize|compressed", name)}
    assert {kernel.name for kernel in [*shipped(arch), *unplanned]} == written
    assert all(kernel.metadata.shared <= TARGETS[arch][1].shared_memory for kernel in shipped(arch))
    with compiling_for(arch):
        runtime = [
            user_kernels.tilewire_local_count_launch.warmup(peers, peers, 1, grid=(1,)),
            timer.tilewire_local_hold.warmup(peers, 1, grid=(1,)),
            trace.tilewire_local_read_clock.warmup(peers, peers, grid=(1,)),
            link_probe.tilewire_barriers.warmup(peers, grid=(1,)),
        ]
    assert all(kernel.kernel for kernel in [*runtime, *users(arch)])


def test_flags_between_ranks_have_system_scope_and_need_no_atomics():
    for kernel in [*talking_to_peers(), *named("finish"), *users("sm_90")[:2]]:
        found = " ".join(instructions(kernel))
        orders = (
            ("st.relaxed.sys", "ld.relaxed.sys")
            if "low_latency" in kernel.name
            else ("st.release.sys", "ld.acquire.sys")
        )
        assert all(order in found for order in orders), kernel.name
        assert "atomic" in kernel.name or not re.search(r"(atom|red)\.\S*sys", found), kernel.name
    assert re.search(
        r"(atom|red)\.\S*(sys\S*release|release\S*sys)", " ".join(instructions(users("sm_90")[2]))
    )


def test_a_barrier_stands_between_a_programs_stores_and_each_release():
    releases = 0
    for kernel in [*shipped("sm_90"), *users("sm_90")]:
        unordered = None
        for instruction in instructions(kernel):
            if "release" in instruction:
                releases += 1
                assert unordered is None, f"{kernel.name}: {unordered} before {instruction}"
            elif instruction.startswith(("st.global", "atom.global.sys", "cp.async.bulk.tensor.3d.global")):
                unordered = instruction
            elif instruction.startswith("bar"):
                unordered = None
    assert releases > 50


def test_no_two_warps_hold_the_same_flag():
    """Else warps could leave a spin at different times. Triton chooses the layouts, and promises nothing."""
    blocks = 0
    for kernel in [*shipped("sm_90"), *users("sm_90")]:
        ir = kernel.asm["ttgir"]
        layouts = dict(re.findall(r"^(#\w+) = (.*)$", ir, re.M))
        for shape, name in re.findall(
            r"inline_asm \"[^\"]*@on (?:ld|st)\..*-> tensor<([\dx]+)xi\d+, ([^>]+)>", ir
        ):
            if name.startswith("#ttg.slice"):  # of a parent whose other dimension has one thread
                dim, parent = re.search(r"dim = (\d), parent = (#\w+)", name).groups()
                tile = [
                    list(map(int, part.split(",")))
                    for part in re.findall(r"\[([\d, ]+)\]", layouts[parent])[:3]
                ]
                assert tile[1][int(dim)] == tile[2][int(dim)] == 1, kernel.name
                tile = [part[: int(dim)] + part[int(dim) + 1 :] for part in tile]
            else:
                tile = [
                    list(map(int, part.split(",")))
                    for part in re.findall(r"\[([\d, ]+)\]", layouts[name])[:3]
                ]
            blocks += 1
            for length, per_thread, threads, warps in zip(map(int, shape.split("x")), *tile, strict=True):
                assert per_thread * threads * warps <= length, (kernel.name, shape, name)
    assert blocks > 50


def test_data_moves_128_bits_at_a_time():
    moving = [*talking_to_peers(), *named("sum_shares", "local_merge")]
    # Packets are 64 bits, the pull moves whole tiles through descriptors, and routing moves no rows.
    for kernel in (kernel for kernel in moving if not kernel.name.endswith(("low_latency", "pull", "route"))):
        found = instructions(kernel)
        assert {"ld.global.v4.b32", "st.global.v4.b32"} <= set(found), kernel.name
        has_words = re.search("merge|moe", kernel.name) or "f8E" in kernel.asm["ttgir"]  # indices or scales
        narrow = "16" if has_words else "16|32"
        assert not [i for i in found if re.match(rf"(ld|st)\.global\.(v2\.)?b({narrow})", i)], kernel.name
    assert {"ld.global.v4.b32", "st.global.v4.b32"} <= set(instructions(users("sm_90")[0]))
    assert any(".v8.bf16" in instruction for instruction in instructions(named("atomic")[0]))


def test_quantizing_divides_for_each_scale_and_not_for_each_value():
    """An exact division is a branch and a call. A thread of the norm holds 16 values, in two groups."""
    (norm,) = (kernel.asm["ptx"] for kernel in named("rms_norm") if ".e4m3" in kernel.asm["ptx"])
    assert 0 < norm.count("div.rn.f32") < 16


def test_the_gemm_keeps_the_tensor_cores_busy(tmp_path):
    assert len(menu()) > 8
    for kernel in [*(kernel for kernel in named("gemm") if ".e4m3" not in kernel.asm["ptx"]), *menu()]:
        ir, hardware = kernel.asm["ttgir"], TARGETS["sm_90"][1]
        assert "wgmma.mma_async" in kernel.asm["ptx"] and kernel.metadata.shared <= hardware.shared_memory
        assert re.search(r"pendings = [1-9]", ir), "no product is in flight while the next loads are issued"
        stages = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xbf16", ir)
        if "1" in stages:
            stages.remove("1")  # the product's tile, which a descriptor stores as a batch of one
        assert len(stages) >= 2 and min(map(int, stages)) == kernel.metadata.num_stages
        assert kernel.metadata.num_stages >= (3 if "low_latency" in kernel.name else 4), kernel.name
        assert "serialized" not in ptxas_report(kernel, "sm_90", tmp_path)


def test_descriptor_accesses_are_ordered_with_flags():
    roles = {"producer": 0, "consumer": 0}
    for kernel in gemms_beside_a_collective():
        found = " ".join(instructions(kernel))
        if "ld.acquire.gpu" in found:
            roles["consumer"] += 1
            assert re.search(r"ld\.acquire\.gpu.*fence\.proxy\.async\.global", found)
        else:
            roles["producer"] += 1
            _, after_last_store = kernel.asm["ttgir"].rsplit("tma_copy_local_to_global", 1)
            assert re.search(r"cp\.async\.bulk\.wait_group .*st\.release\.gpu", after_last_store, re.S)
    assert all(roles.values())
    (pull,) = (kernel.asm["ttgir"] for kernel in named("pull"))
    assert re.search(r"ld\.acquire\.sys.*fence\.proxy\.async\.global.*tma_copy_global_to_local", pull, re.S)
    assert re.search(
        r"wait_group .*release.*acquire.*fence\.proxy\.async", " ".join(instructions(users("sm_90")[0]))
    )


def test_each_signal_of_a_gemm_is_a_release_after_its_stores_have_finished():
    for kernel in named("gemm_producer"):
        # The IR keeps the program's order, which the assembly's blocks do not.
        *before_each, _ = kernel.asm["ttgir"].split("st.release.gpu")
        assert before_each and all(
            re.search(r"cp\.async\.bulk\.wait_group 0;.*bar\.sync 0;", text, re.S) for text in before_each
        )


def test_a_collective_fits_beside_the_gemm():
    """An SM has 228 KiB of shared memory, of which each program reserves one, and 65,536 registers."""
    (beside_copies,) = (k for k in named("gemm") if k.name == "tilewire_gemm" and k.metadata.maxnreg)
    gemms = [*gemms_beside_a_collective(), beside_copies]
    gemm = max(kernel.metadata.shared for kernel in gemms)
    gemm_registers = max((k.metadata.maxnreg or 255) * k.metadata.num_warps for k in gemms)
    collectives = [k for k in shipped("sm_90") if "gemm" not in k.name and (k.metadata.maxnreg or 255) < 128]
    assert len(collectives) > 5
    for kernel in collectives:
        assert gemm + kernel.metadata.shared + 2 * (1024 + 128) <= 228 * 1024, kernel.name
        assert 32 * (gemm_registers + kernel.metadata.maxnreg * kernel.metadata.num_warps) <= 65536, (
            kernel.name
        )


def test_spans_compile_to_nothing_unless_a_trace_is_on():
    def clock_reads(traced):
        world = absent_world("sm_90", traced=traced)
        call(world, "matmul_all_reduce", "two_shot")
        return compile_loaded(world)[0].asm["ptx"].count("globaltimer")  # the GEMM, which never waits

    assert clock_reads(False) == 0 < clock_reads(True)


@pytest.mark.parametrize("algorithm", ["sequential", "two_shot"])
def test_every_tile_fits_when_rows_of_the_product_are_not_aligned(algorithm):
    world = absent_world("sm_90", size=2, warms_up=True)
    a, weight = blank(torch.bfloat16, 1, 4096), blank(torch.bfloat16, 1151, 4096)
    tw.matmul_all_reduce(a, weight.T, world, bias=weight[:, 0], algorithm=algorithm)
    world.loaded = {key: loaded for key, loaded in world.loaded.items() if "SPEC" in loaded[0].constants}
    most = max(kernel.metadata.shared for kernel in compile_loaded(world))
    assert 200_000 < most <= TARGETS["sm_90"][1].shared_memory - 2 * (1024 + 128)


@pytest.mark.parametrize(("size", "top_k", "own_experts"), [(1, 1, 1), (1, 3, 3), (3, 2, 50), (8, 6, 1)])
def test_routing_compiles_for_blocks_of_any_size(size, top_k, own_experts):
    world, ids = absent_world("sm_90", size), blank(torch.int64, 5, top_k)
    rows, route = tw.dispatch(
        blank(torch.bfloat16, 5, 24), ids, world, experts=size * own_experts, max_tokens=5
    )
    for algorithm in ("one_shot", "low_latency"):
        tw.combine(rows, ids.float(), route, world, algorithm=algorithm)
    assert len(compile_loaded(world)) == 4


def ptxas_report(kernel, arch, folder):
    (folder / "kernel.ptx").write_text(kernel.asm["ptx"])
    number = int(arch.removeprefix("sm_"))
    command = [get_ptxas(number).path, "-v", f"--gpu-name={arch}{'a' * (number >= 90)}", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert "registers" in report
    return report


@pytest.mark.other_targets
@pytest.mark.parametrize("arch", [arch for arch in TARGETS if arch != "sm_90"])
def test_on_other_gpus_the_gemm_loads_128_bits_in_a_pipeline_and_spills_nothing(arch, tmp_path):
    gemms = [kernel for kernel in shipped(arch) if kernel.name.startswith("tilewire_gemm")]
    assert len(gemms) >= 3
    for kernel in gemms:
        ir = kernel.asm["ttgir"]
        stages = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x(?:bf16|f8)", ir)
        assert kernel.metadata.num_stages > 1 and len(stages) >= 2, kernel.name
        if arch.startswith("gfx"):
            code = kernel.asm["amdgcn"]
            assert re.search(r"global_load_(lds_)?dwordx4", code) and "global_load_ushort" not in code
            assert ".vgpr_spill_count: 0" in code, kernel.name
        else:
            found = set(instructions(kernel))
            assert any(i.startswith(("cp.async.cg", "cp.async.bulk.tensor")) for i in found), kernel.name
            assert not {"ld.global.b16", "st.global.b16"} & found and max(map(int, stages)) > 1, kernel.name
            assert " 0 bytes spill stores" in ptxas_report(kernel, arch, tmp_path), kernel.name


@pytest.mark.parametrize("kind", ["fast", "row", "block"])
def test_the_fp8_gemm_spills_nothing_and_leaves_room_for_a_collective(kind, tmp_path):
    world = absent_world("sm_90")
    for algorithm in ("sequential", "two_shot"):
        call_scaled(world, "matmul_all_reduce", algorithm, kind)
    alone, producer, collective = (k for k in compile_loaded(world) if k.metadata.maxnreg != 128)
    report = ptxas_report(alone, "sm_90", tmp_path)
    assert (
        ".e4m3.e4m3" in alone.asm["ptx"] and " 0 bytes spill stores" in report and "serialized" not in report
    )
    assert ("maxNumImpreciseAcc = 128 " in alone.asm["ttgir"]) == (kind == "row")
    assert producer.metadata.shared + collective.metadata.shared + 2 * (1024 + 128) <= 228 * 1024


@pytest.mark.other_targets
@pytest.mark.parametrize("arch", [arch for arch in TARGETS if arch not in ("sm_80", "sm_90")])
def test_the_fp8_gemm_compiles_for_other_gpus(arch):
    world = absent_world(arch, size=1)
    for kind in ("row", "block"):
        call_scaled(world, "matmul_all_reduce", "sequential", kind)
    assert [kernel.metadata.shared <= TARGETS[arch][1].shared_memory for kernel in compile_loaded(world)] == [
        True
    ] * 2


@pytest.mark.other_targets
def test_on_amd_an_all_reduce_of_8_ranks_loads_128_bits():
    world = absent_world("gfx942", size=8)
    call(world, "all_reduce", "one_shot")
    (kernel,) = compile_loaded(world)
    assert kernel.asm["amdgcn"].count("global_load_dwordx4") >= 8
