"""Python imports this as it starts, in every process below `tilewire run`."""

import importlib
import importlib.util
import sys
from pathlib import Path

sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]

if importlib.util.find_spec("tilewire"):  # the script may start a Python of another environment
    from tilewire.run.imports import watch_imports

    watch_imports()

# This module hides any other of its name, such as a Linux distribution's.
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _this
