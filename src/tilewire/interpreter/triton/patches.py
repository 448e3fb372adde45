"""Replacing other modules' attributes for a while, and putting them back."""

import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

_ABSENT = object()


class Patches:
    """Attributes to replace while anyone is inside `with`."""

    def __init__(self, define: Callable[["Patches"], None]) -> None:
        self._define = define
        self._new: dict[tuple[Any, str], Any] = {}
        self._old: list[Any] = []
        self._replacements: dict[int, Any] = {}  # by the id of a module's original
        self._depth = 0
        self._lock = threading.Lock()

    @property
    def are_applied(self) -> bool:
        return self._depth > 0

    def set_attr(self, owner: Any, name: str, value: Any) -> None:
        self._new[owner, name] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        self._new[owner, name] = wrapper(self._new[owner, name])

    def in_place_of(self, value: Any) -> Any:
        """For a module's attribute that someone took before it was replaced."""
        return self._replacements.get(id(value), value)

    def __enter__(self) -> None:
        with self._lock:
            if not self._new:
                self._define(self)
                self._replacements = {
                    id(vars(owner)[name]): new
                    for (owner, name), new in self._new.items()
                    if isinstance(owner, ModuleType) and name in vars(owner)
                }
            if not self._depth:
                self._old = [vars(owner).get(name, _ABSENT) for owner, name in self._new]
                self._assign(self._new.values())
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            if not self._depth:
                raise RuntimeError("the interpreter is not active")
            self._depth -= 1
            if not self._depth:
                self._assign(self._old)

    def _assign(self, values: Iterable[Any]) -> None:
        for (owner, name), value in zip(self._new, values, strict=True):
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
