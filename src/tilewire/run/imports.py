"""Makes `iris` ours, and installs the stand-ins as late as it can.

A script may set variables that torch reads on import, and some of its processes never need torch.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from tilewire.run.options import Options

_LIBRARIES = ("torch", "triton", "tilewire")
_OURS = "tilewire.iris"


class _Iris(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == "iris" else None

    def exec_module(self, module: ModuleType) -> None:
        """Give every module its second name at once, so that none is loaded twice."""
        importlib.import_module(_OURS)
        for name, ours in list(sys.modules.items()):
            if f"{name}.".startswith(f"{_OURS}."):
                sys.modules[name.removeprefix("tilewire.")] = ours


class _AfterLibraries(MetaPathFinder):
    """Calls `action` once, when torch or Triton has been imported and no library is left half loaded."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._loading = action, 0

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if self._loading or name.partition(".")[0] not in _LIBRARIES:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and (loader := spec.loader):
            load = loader.exec_module

            def load_then_act(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                self._loading += 1
                try:
                    load(module)
                finally:
                    self._loading -= 1
                if not self._loading and {"torch", "triton"} & sys.modules.keys() and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._action()

            vars(loader)["exec_module"] = load_then_act
        return spec


def watch_imports() -> None:
    if options := Options.from_environment():
        if options.project:
            sys.path.append(options.project)
        stand_ins = "tilewire.run.cpu" if options.on_cpu else "tilewire.run.gpu"
        sys.meta_path[:0] = [
            _Iris(),
            _AfterLibraries(lambda: importlib.import_module(stand_ins).install(options)),
        ]
