"""What runs around a sharded model's modules in every step."""
