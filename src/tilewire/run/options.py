"""What the command tells each process of a run, through the environment."""

import json
import os
from dataclasses import asdict, dataclass

_VARIABLE = "TILEWIRE_RUN"


@dataclass(frozen=True)
class Options:
    on_cpu: bool
    check: bool
    project: str | None  # the script's project, which goes on `sys.path`
    folder: str  # for the run's own files

    def to_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Options | None":
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
