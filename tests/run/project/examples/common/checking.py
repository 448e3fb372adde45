"""Scripts import this from the project's root, which is not their own folder."""

import torch


def assert_product(a, b, c):
    torch.testing.assert_close(c, (a.float() @ b.float()).to(c.dtype), rtol=0, atol=0)
