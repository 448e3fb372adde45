"""Writes api.md from the docstrings. Run `python docs/make_api.py` after changing one."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triton import JITFunction

import tilewire as tw

PAGE = Path(__file__).with_name("api.md")
MODULES = {
    "tw": tw,
    "tw.nn": tw.nn,
    "tw.timeline": tw.timeline,
    "iris": tw.iris,
    "iris.ccl": tw.iris.ccl,
    "iris.ops": tw.iris.ops,
    "iris.hip": tw.iris.hip,
    "iris.device.utils": tw.iris.device.utils,
}
OPENING = """\
# API reference

This page is made from the docstrings by `python docs/make_api.py`. It assumes `import tilewire as tw` and
`from tilewire import iris`. W is the number of ranks. A collective call is one that every rank must make,
in the same order. A function marked "in a kernel" can be called only from a `@triton.jit` function.
"""

_NOT_MADE_BY_USERS = (
    tw.World,
    tw.Work,
    tw.Graph,
    tw.Timing,
    tw.iris.Context,
    tw.iris.DeviceTracing,
    tw.iris.Tracing,
    BaseException,
    dict,
    int,
)
_HOOKS = ("extra_repr", "type")  # torch's and Triton's own
_FIELD = re.compile(r"^    (\w+(?:, \w+)*): ", re.MULTILINE)  # under a heading such as "Args:"


def function_of(value: Any) -> Any:
    """The plain function behind a descriptor or a kernel; anything else as it is."""
    for kind, attribute in (staticmethod | classmethod, "__func__"), (property, "fget"), (JITFunction, "fn"):
        value = getattr(value, attribute) if isinstance(value, kind) else value
    return value


def public_objects(prefix: str) -> Iterator[tuple[str, Any]]:
    """A module's functions and classes, each class followed by its methods and properties."""
    module, seen = MODULES[prefix], set()
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if not callable(value) or value in seen:
            continue
        seen.add(value)
        yield f"{prefix}.{name}", value
        for base in value.__mro__ if inspect.isclass(value) else ():
            members = vars(base).items() if base.__module__.startswith("tilewire") else ()
            for member, attribute in sorted(members):
                if member[0] != "_" and member not in _HOOKS and inspect.isfunction(function_of(attribute)):
                    yield f"{prefix}.{name}.{member}", attribute


def _parameters(value: Any) -> str:
    if isinstance(value, property) or (inspect.isclass(value) and issubclass(value, _NOT_MADE_BY_USERS)):
        return ""
    shown = [
        parameter.replace(
            annotation=parameter.empty, default=getattr(parameter.default, "value", parameter.default)
        )
        for parameter in inspect.signature(function_of(value)).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return re.sub(r"<function .*?>", "...", str(inspect.Signature(shown)))


def _entry(name: str, value: Any, level: int) -> str:
    text = _FIELD.sub(r"- `\1`: ", inspect.getdoc(function_of(value)) or "")
    text = re.sub(r"^(\w+:)\n- ", r"\1\n\n- ", text, flags=re.MULTILINE)
    where = " (in a kernel)" if isinstance(getattr(value, "__func__", value), JITFunction) else ""
    return f"{'#' * level} {name.rpartition('.')[2]}\n\n`{name}{_parameters(value)}`{where}\n\n{text}\n"


def render() -> str:
    parts = [OPENING]
    for prefix, module in MODULES.items():
        parts.append(f"## {prefix}\n")
        if module is not tw:  # whose docstring is about how it loads
            parts.append(f"{inspect.getdoc(module)}\n")
        for name, value in public_objects(prefix):
            parts.append(_entry(name, value, level=2 + name.count(".") - prefix.count(".")))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())
