"""Importing the parts that stand on Triton's private modules, which may differ in any release."""

import importlib
import sys
import warnings
from types import ModuleType

import triton

from tilewire.errors import TilewireError

OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)

_LAUNCH = "tilewire.interpreter.triton.launch"
_TESTED = "mode='cpu' is made for Triton {}.{} to {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON)
_REMEDY = f"run pip install 'triton<{NEWEST_TRITON[0]}.{NEWEST_TRITON[1] + 1}', or use a GPU mode"


def load(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, AttributeError) as error:
        raise TilewireError(f"{_TESTED}, and cannot use {triton.__version__} ({error}); {_REMEDY}") from error


def require_usable_triton() -> None:
    load(_LAUNCH)
    release = tuple(map(int, triton.__version__.split(".")[:2]))
    if not OLDEST_TRITON <= release <= NEWEST_TRITON:
        warnings.warn(
            f"{_TESTED}, and is untested with {triton.__version__}; if it fails, {_REMEDY}", stacklevel=2
        )


def is_active() -> bool:
    return _LAUNCH in sys.modules and load(_LAUNCH).is_active()
