"""The file to attach to a bug report."""

import dataclasses
import json
import platform
from collections.abc import Mapping

import torch
import triton

from tilewire._version import __version__
from tilewire.selftest.options import Options
from tilewire.selftest.runner import Outcome

VERSION = 1


def as_json(options: Options, outcomes: Mapping[str, Outcome]) -> str:
    versions = {
        "tilewire": __version__,
        "python": platform.python_version(),
        "linux": platform.release().partition("-")[0],
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }
    steps = {
        name: {key: getattr(outcome, key) for key in ("status", "summary", "seconds", "details")}
        for name, outcome in outcomes.items()
    }
    report = {"versions": versions, "options": dataclasses.asdict(options), "steps": steps}
    return json.dumps({"format": "selftest", "version": VERSION, **report}, indent=2) + "\n"
