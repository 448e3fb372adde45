"""Training a small mixture of experts. Each rank has its own tokens, and holds two of the experts."""

import torch
from torch import nn

import tilewire as tw

HIDDEN, WIDTH, OWN_EXPERTS, TOP_K = 16, 32, 2, 2


class Mixture(nn.Module):
    def __init__(self, world: tw.World) -> None:
        super().__init__()
        self.world = world
        self.router = nn.Parameter(
            tw.broadcast(torch.randn(HIDDEN, OWN_EXPERTS * world.size).to(world.device), world)
        )
        self.gate_up = nn.Parameter(
            torch.randn(OWN_EXPERTS, 2 * WIDTH, HIDDEN).to(world.device) / HIDDEN**0.5
        )
        self.down = nn.Parameter(torch.randn(OWN_EXPERTS, HIDDEN, WIDTH).to(world.device) / WIDTH**0.5)
        # All ranks hold the router, and each has seen only its own tokens. An expert has seen them all.
        self.router.register_hook(lambda grad: tw.all_reduce(grad, world))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores, ids = (x @ self.router).topk(TOP_K)
        return tw.moe(x, ids, scores.softmax(-1), self.gate_up, self.down, self.world)


def train_experts(world: tw.World, steps: int = 8) -> str:
    model = Mixture(world)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    x = torch.randn(12 + world.rank, HIDDEN).to(world.device)  # ranks need not have as many tokens
    losses = []
    for _ in range(steps):
        loss = (model(x) - x.roll(1, -1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(tw.all_reduce(loss.detach(), world, op="avg").item())
    assert losses[-1] < losses[0] / 2, losses
    return f"rank {world.rank} saw the loss fall from {losses[0]:.2f} to {losses[-1]:.2f}"


def main() -> None:
    print(*tw.spawn(train_experts, ranks=2), sep="\n")


if __name__ == "__main__":
    main()
