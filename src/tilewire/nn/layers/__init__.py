"""The sharded layers, and what they are made of."""
