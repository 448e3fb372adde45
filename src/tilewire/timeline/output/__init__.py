"""Figures and devices as sentences, tables and files."""
