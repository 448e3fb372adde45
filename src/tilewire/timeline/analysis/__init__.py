"""Devices in, figures out."""
