"""The race checker: vector clocks over programs, and a history of accesses that all ranks share."""

from tilewire.interpreter._checker._checker import Checker
from tilewire.interpreter._checker._shadow import shadow_size

__all__ = ["Checker", "shadow_size"]
