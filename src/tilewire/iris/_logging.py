"""Iris's logger."""

import logging
import os

import torch.distributed as dist

logger = logging.getLogger("iris")


def set_logger_level(level: int | str) -> None:
    """Show messages of this level and above: `iris.DEBUG`, `INFO`, `WARNING` or `ERROR`."""
    logger.setLevel(level)


def _tag_with_rank(record: logging.LogRecord) -> bool:
    if not hasattr(record, "rank"):  # a context tags its own messages
        record.rank = f"{dist.get_rank()}/{dist.get_world_size()}" if dist.is_initialized() else "?/?"
    return True


def _configure() -> None:
    level = os.environ.get("IRIS_LOG_LEVEL") or "INFO"
    if level.upper() not in logging.getLevelNamesMapping():
        raise ValueError(f"IRIS_LOG_LEVEL must be DEBUG, INFO, WARNING or ERROR; got {level!r}")
    set_logger_level(level.upper())
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.addFilter(_tag_with_rank)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [Iris] [%(rank)s] %(message)s"))
        logger.addHandler(handler)


_configure()
