"""Choosing a call's algorithm, tiles and grids."""
