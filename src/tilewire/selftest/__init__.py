"""What `tilewire selftest` runs: steps that try a machine, each in processes of its own."""

from tilewire.selftest.catalog import STEPS
from tilewire.selftest.options import PLANTS, Options, settle
from tilewire.selftest.report import as_json
from tilewire.selftest.runner import Outcome, Status, run_step, wait_for_all

__all__ = ["PLANTS", "STEPS", "Options", "Outcome", "Status", "as_json", "run_step", "settle", "wait_for_all"]
