"""Did my kernels overlap? Exact figures from any profiler's file, with no GPU and no torch.

>>> report = tw.timeline.analyze("trace.json.gz", why=True)
>>> report["devices"][0]["exposed_comm_ns"]
>>> report.write_html("timeline.html")
"""

from typing import TYPE_CHECKING, Any

from tilewire.timeline._problems import TraceError

if TYPE_CHECKING:
    from tilewire.timeline._report import Report, analyze

__all__ = ["Report", "TraceError", "analyze"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the text and table readers can be imported without numpy.
    if name in __all__:
        from tilewire.timeline import _report

        return getattr(_report, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
