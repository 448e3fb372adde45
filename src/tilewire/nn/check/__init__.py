"""Checking a new kind of step: a rehearsal, and the decisions that follow from its trace."""
