"""Did my kernels overlap? Exact figures from any profiler's file, with no GPU and no torch.

>>> report = tw.timeline.analyze("trace.json.gz", why=True)
>>> report["devices"][0]["exposed_comm_ns"]
>>> report.write_html("timeline.html")
"""

from tilewire.timeline.errors import TraceError
from tilewire.timeline.report import Report, analyze

__all__ = ["Report", "TraceError", "analyze"]
