"""Compiles a user's kernel for sm_90, and reads the result."""

import re
import subprocess
import tempfile
from pathlib import Path

from triton.backends.nvidia.compiler import get_ptxas

from tests.compiling import compiling_for


def assemble(kernel, *args, **kwargs):
    with compiling_for("sm_90"):
        return kernel.run(*args, grid=(1,), warmup=True, **kwargs).asm["ptx"]


def accesses(ptx, *prefixes):
    """The distinct instructions that start with any of `prefixes`."""
    return {word for word in re.findall(r"(?<![\w.])[a-z]+\.[\w.:]+", ptx) if word.startswith(prefixes)}


def ptxas_log(ptx):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
