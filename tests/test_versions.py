"""What we import, and what an untested Triton is told."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import triton

import tilewire as tw
from tilewire.runtime import make_settings

ROOT = Path(__file__).parents[1]
DISTRIBUTIONS = {"cuda": "cuda-bindings", "google": "protobuf", "charset_normalizer": "charset-normalizer"}


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines
    ]
    declared = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"] + extras}
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    foreign = imported - sys.stdlib_module_names - {"tilewire"}
    assert "torch" in foreign and {DISTRIBUTIONS.get(name, name) for name in foreign} <= declared


def test_an_untested_triton_gets_a_warning_in_cpu_mode(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.10.0+git1234")
    with pytest.warns(UserWarning, match=r"untested with 3\.10\.0.*triton<3\.10"):
        make_settings("cpu")


def test_a_torch_without_the_cuda_bindings_is_told_what_to_install(monkeypatch):
    from tilewire.runtime.device import cuda_driver

    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(tw.TilewireError, match=r"tilewire\[cuda\]"):
        cuda_driver.has_host_atomics(0)


WITHOUT_TRITONS_INTERPRETER = """
import sys
sys.modules["triton.runtime.interpreter"] = None
import tilewire as tw, tilewire.nn, tilewire.iris, tilewire.bench.runner
assert not {"tilewire.interpreter.core", "tilewire.interpreter.triton"} & sys.modules.keys()
tw.spawn(print, 2, mode="cpu")
"""


@pytest.mark.slow
def test_only_cpu_mode_needs_tritons_private_modules():
    command = [sys.executable, "-c", WITHOUT_TRITONS_INTERPRETER]
    errors = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert "TilewireError: mode='cpu' is made for Triton 3.6 to 3.9, and cannot use" in errors, errors


CACHE_KEYS = """
import sys
import tilewire.ops
from tilewire.runtime import INTERPRETER
from tilewire.runtime.device.compiler import prepare_compiler

prepare_compiler(INTERPRETER)
modules = [module for name, module in sys.modules.items() if name.startswith("tilewire.kernels.")]
kernels = {name: f for m in modules for name, f in vars(m).items() if name.startswith("tilewire_")}
names = sorted(kernels, reverse=sys.argv[1] == "backwards")
print(*sorted(f"{name}:{kernels[name].cache_key}" for name in names))
"""


@pytest.mark.slow
@pytest.mark.compiles
def test_a_kernels_key_in_tritons_cache_does_not_depend_on_what_was_compiled_before():
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", CACHE_KEYS, order], text=True).split()
        for order in ("forwards", "backwards")
    )
    assert len(forwards) > 20 and forwards == backwards
