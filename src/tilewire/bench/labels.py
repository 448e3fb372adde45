"""The words that go with results, in a table or a plot: what ran, where, and what the times can mean."""

from collections.abc import Sequence

from tilewire.bench.results import Result
from tilewire.bench.values import format_bytes
from tilewire.text import printable

_PROBLEM = (
    "m",
    "n",
    "k",
    "m_comm",
    "n_comm",
    "size",
    "datatype",
    "scaling",
    "algorithm",
    "schedule",
    "graph",
)
_PLACE = ("num_ranks", "mode", "link", "input_memory", "output_memory")
_TUNING = ("BLK_M", "BLK_N", "BLK_K", "gsize_m", "num_stages", "num_warps", "gemm_sms", "comm_sms")


def describe(result: Result, key: str) -> str:
    value = result.get(key)
    if key == "algorithm" and result.get("requested_algorithm", value) != value:
        return f"{value} ({result['requested_algorithm']})"
    return "-" if value is None else format_bytes(value) if key == "size" else printable(str(value))


def differing(results: Sequence[Result]) -> list[str]:
    """The options that tell these results apart."""

    def varied(*keys: str) -> list[str]:
        return [key for key in keys if len({describe(result, key) for result in results} - {"-"}) > 1]

    keys = varied(*_PROBLEM, *_PLACE, "distribution", "only_gemm", "only_comm")
    keys = [
        key
        for key in keys
        if key not in ("m_comm", "n_comm") or any(r[key] not in (None, r[key[0]]) for r in results)
    ]
    # Tiles follow from the problem, so they are shown only where nothing else differs.
    distinct = len({tuple(describe(result, key) for key in keys) for result in results}) == len(results)
    return keys if distinct else keys + varied(*_TUNING)


def heading(results: Sequence[Result]) -> str:
    """Two lines, with what all these results have in common."""
    first = results[0]

    def shared(*keys: str) -> str:
        same = [
            key
            for key in keys
            if first.get(key) is not None and all(r.get(key) == first[key] for r in results)
        ]
        return " ".join(f"{key}={describe(first, key)}" for key in same)

    devices = ", ".join(dict.fromkeys(result["device"] for result in results))
    return f"{first['workload']} {shared(*_PROBLEM)}\n{devices} {shared('num_ranks', 'mode', 'link')}"


def caveat(result: Result) -> str | None:
    if "total_ms" not in result:
        return None
    if result["mode"] == "cpu":
        return "These times measure Triton's interpreter, and say nothing about a GPU."
    if result["ranks_per_card"] == 1:
        return None
    if result["mode"] == "split":
        return f"Ranks are partitions of one card, {result['total_sms']} SMs each, not separate GPUs."
    return "Ranks take turns on shared cards, so these times are meaningless; try --mode split."
