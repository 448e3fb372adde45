"""Attention over keys and values that are split between ranks."""

from tilewire.ops.attention.layouts import join_sequence, split_sequence
from tilewire.ops.attention.sequence import attention

__all__ = ["attention", "join_sequence", "split_sequence"]
