"""Iris's helpers for kernels."""

from tilewire.iris.device import utils

__all__ = ["utils"]
