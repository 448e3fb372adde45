"""Statistics, kinds, pairs and filters."""

import pytest

from tests.timeline.samples import (
    EVENTS,
    KINETO,
    NCCL,
    SCENE_FIGURES,
    assert_scene,
    chrome,
    device_of,
    figures,
    kernel,
    launch,
    named,
    names,
    report_of,
    span,
)
from tilewire.timeline import TraceError


def test_statistics():
    (row,) = device_of(chrome(*(kernel("k", 1000 * n, n) for n in range(1, 201))))["by_kernel"]
    assert row == {
        "name": "k",
        "kind": "compute",
        "count": 200,
        "total_ns": 20_100_000,
        "mean_ns": 100_500,
        "min_ns": 1000,
        "max_ns": 200_000,
        "p50_ns": 100_000,
        "p90_ns": 180_000,
        "p99_ns": 198_000,
        "overlapped_ns": 0,
    }


def test_a_pair_names_both_sides():
    step = span("ProfilerStep#3", 0, 50, "user_annotation")
    trace = chrome(step, launch(10, 1), kernel("a", 100, 40, correlation=1), kernel("b", 130, 30))
    assert device_of(trace, pairs=True)["pairs"] == [
        {
            "a": {
                "name": "a",
                "thread": 901,
                "stream": 7,
                "iteration": 3,
                "start_ns": 100_000,
                "end_ns": 140_000,
            },
            "b": {
                "name": "b",
                "thread": None,
                "stream": 7,
                "iteration": None,
                "start_ns": 130_000,
                "end_ns": 160_000,
            },
            "overlap_ns": 10_000,
            "pct_of_a": 25.0,
            "pct_of_b": 33.3333,
        }
    ]


def test_touching_and_empty_kernels_count_but_overlap_nothing():
    device = device_of(chrome(kernel("a", 0, 10), kernel("b", 10, 10), kernel("c", 5, 0)), pairs=True)
    assert (device["kernels"], device["max_concurrency"], device["pairs"]) == (3, 1, [])


def test_too_many_pairs_are_counted_but_not_listed():
    table = "name,start_ns,end_ns\n" + "k,1,2\n" * 1500
    assert device_of(table)["overlapping_pairs"] == 1_124_250
    with pytest.raises(TraceError, match="1,124,250 pairs overlap"):
        report_of(table, pairs=True)


def test_name_pairs_says_when_it_leaves_names_out():
    report = report_of("name,start_ns,end_ns\n" + "".join(f"k{n},{n},{n + 2}\n" for n in range(502)))
    assert "502 kernel names overlap" in report["warnings"][0]
    assert len(report["devices"][0]["name_pairs"]) == 499


KINDS = {
    "comm": [
        NCCL,
        "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclDevComm*, unsigned long, ncclWork*)",
        "_Z23ncclDevKernel_Generic_124ncclDevKernelArgsStorageILm4096EE.kd",
        "void rcclGenericKernel<1, false>(ncclDevKernelArgsStorage<4096ul>)",
        "mscclKernel_Sum_float_Simple_false(ncclDevComm*, mscclAlgo*, mscclWork*)",
        "void mscclpp::executionKernel<__half, mscclpp::LL16Packet>(int, __half*)",
        "void allreduce7<__half>(__half*, __half*, mscclpp::SmChannelDeviceHandle*)",
        "nvshmemi_proxy_rma_entrypoint(void*, void*)",
        "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
        "void deep_ep::intranode::combine<__nv_bfloat16, 8, 768, 4096>(int*)",
        "void internode_ll::dispatch<true, 7168>(void*)",
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)",
        "void <unnamed>::two_shot_all_reduce_kernel_inplace<c10::BFloat16, 16, 2>(c10::BFloat16**)",
        "c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "tilewire_all_reduce_two_shot",
        "void flashinfer::trtllm_mnnvl_allreduce::twoshotAllreduceKernel<(unsigned char)4, __half>(int)",
        "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<int>(int)",
        "void aiter::reduce_scatter_cross_device_store<std::bfloat16_t, 2>(int)",
        "void aiter::allReduceQuantFp8<std::bfloat16_t, 2>(int)",
        "_ZN5aiter26cross_device_reduce_2stageIDF16bLi8EEEvPNS_8RankDataE.kd",
        "EpDispatchInterNodeV1Kernel",
        "void mori::moe::EpCombineIntraNodeKernel<hip_bfloat16>(int)",
        "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<int>(int)",
        "void tensorrt_llm::twoShotAllReduceKernel<__half, 8>(int)",
        "void userbuffers_fp16_sum_inplace_gpu_rw_ag<2>(int)",
        "kuserbuffers_pushsendrecv(int*, int*)",
    ],
    "compute": [
        "void at::native::reduce_kernel<512, 1>(at::native::ReduceOp<float>)",
        "broadcast_kernel(CuKernelContext)",
        "triton_poi_fused_all_reduce_add_0",
        "void scale<float>(float*, ncclDataType_t)",
        "funcclone_kernel",
        "small_reduce_kernel",
        "void cub::DeviceReduceKernel<DispatchReduce<AllReduceOp>>(int)",
        "void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)",
        "__amd_rocclr_copyBuffer.kd",
        "memcpy32_post",
        "tilewire_gemm",
        "tilewire_gemm_producer",
        "tilewire_local_rms_norm",
    ],
    "fused": ["tilewire_fused_matmul_all_reduce", "gemm_reduce_scatter_kernel"],
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in KINDS for name in KINDS[kind]])
def test_kind(kind, name):
    assert device_of(chrome(kernel(name, 1, 1)))["by_kernel"][0]["kind"] == kind


@pytest.mark.parametrize("name", ["FillBuffer", "Memset (Device)", "dma_request", "event_record", "Marker"])
def test_fills_transfers_and_events_are_not_kernels(name):
    assert_scene(report_of(chrome(*EVENTS, kernel(name, 0, 900))))


def test_the_traces_own_evidence_marks_communication_whatever_its_name():
    kineto = chrome(kernel("mystery", 1, 1, **{"Collective name": "allreduce"}))
    xla = chrome(
        named(1, "/device:GPU:0"),
        named(1, "Stream #7", 7),
        span("k", 1, 1, pid=1, tid=7, hlo_op="all-gather.3"),
    )
    assert [device_of(trace)["comm_kernels"] for trace in (kineto, xla)] == [1, 1]


def test_the_caller_can_add_kinds_and_fused_kernels_point_to_tile_traces():
    report = report_of(KINETO, comm="^relu", fused=["ge.m"])
    expected = {"comm_kernels": 2, "comm_ns": 120_500, "fused_ns": 100_000, "compute_ns": 100_000}
    assert figures(report["devices"][0], like=expected) == expected
    assert "--trace_tiles" in report["warnings"][0]


STEPPED = chrome(
    *(span(f"ProfilerStep#{n}", 100 * n, 100, "user_annotation") for n in (1, 2)),
    launch(190, 1),
    launch(210, 2),
    kernel("launched in 1", 220, 10, correlation=1),
    kernel("launched in 2", 230, 10, stream=8, correlation=2),
    kernel("elsewhere", 400, 10, device=1),
)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"name": "in [12]"}, {"launched in 1", "launched in 2"}),
        ({"name": ["1$", "^else"]}, {"launched in 1", "elsewhere"}),
        ({"device": "1"}, {"elsewhere"}),
        ({"stream": 8}, {"launched in 2"}),
        ({"stream": [7, 8], "device": 0}, {"launched in 1", "launched in 2"}),
        ({"step": 1}, {"launched in 1"}),
        ({"start": "10us", "end": "0.1 ms"}, {"launched in 2"}),
        ({"end": 10_000}, {"launched in 1"}),
    ],
)
def test_filters(options, kept):
    assert set().union(*map(names, report_of(STEPPED, **options)["devices"])) == kept


def test_a_window_cuts_the_kernels_that_cross_it():
    device = device_of(KINETO, start="75us", end="125us")
    assert (device["span_ns"], device["overlap_ns"], device["exposed_comm_ns"]) == (50_000, 25_000, 25_000)
    assert [row["total_ns"] for row in device["by_kernel"]] == [50_000, 25_000]
    assert figures(device_of(KINETO, start=0, end="1e30 s")) == SCENE_FIGURES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": 5}, "devices present: 0, 1"),
        ({"stream": 5}, "streams present: 7, 8"),
        ({"step": 5}, "steps present: 1, 2"),
        ({"start": "1s"}, "the last kernel ends at 190.000 us"),
        ({"name": "nothing"}, "names must match 'nothing'"),
        ({"name": "("}, "not a regular expression"),
        ({"start": "20"}, "such as 250us"),
        ({"start": "2ms", "end": "1ms"}, "is not after start"),
        ({"step": "last"}, "not a whole number"),
        ({"top": -1}, "not a count"),
        ({"unit": "furlongs"}, "not one of ns"),
        ({"pattern": "(?P<name>.)"}, "needs the groups"),
        ({"pattern": "(?P<nmae>.)"}, "has the group 'nmae'"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        report_of(STEPPED, **options)
