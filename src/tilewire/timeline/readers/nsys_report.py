"""An `.nsys-rep`, whose format only Nsight Systems knows: `nsys export` turns it into SQLite."""

import shlex
import shutil
import subprocess
from pathlib import Path

from tilewire.timeline.errors import TraceError

SUFFIXES = (".nsys-rep", ".qdrep")


def export(report: Path, name: str, folder: Path) -> Path:
    """Export into `folder`, so that nothing is written beside the user's file."""
    if not (nsys := shutil.which("nsys")):
        raise TraceError(
            "this is an Nsight Systems report, and `nsys` is not on the PATH; where it is installed, run "
            f"`nsys export --type sqlite {shlex.quote(name)}` and give the .sqlite file"
        )
    # nsys goes by a file's suffix.
    link = folder / ("report.qdrep" if name.endswith(".qdrep") else "report.nsys-rep")
    link.symlink_to(report.resolve())
    database = folder / "report.sqlite"
    # NCCL's communicators and sizes are in the blobs, which newer versions leave out unless asked.
    blobs = ["--include-blobs=true"] if "--include-blobs" in _run(nsys, "export", "--help").stdout else []
    done = _run(nsys, "export", "--type", "sqlite", "--output", str(database), *blobs, str(link))
    if done.returncode or not database.is_file():
        said = " ".join(done.stdout.split())[-400:] or f"exit status {done.returncode}"
        raise TraceError(f"`nsys export` failed: {said}")
    return database


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
