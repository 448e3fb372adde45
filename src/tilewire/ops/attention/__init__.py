"""Attention over keys and values that are split between ranks."""
