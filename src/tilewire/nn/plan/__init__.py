"""From a plan to the layers that replace a model's own."""
