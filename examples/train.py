"""Train a small Llama on two ranks, with tensor and sequence parallelism: `python examples/train.py`.

It needs the `transformers` extra, and no GPU. The model learns to count.
"""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tilewire as tw

PLAN = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], "colwise"),
    **dict.fromkeys(["o_proj", "down_proj"], "rowwise"),
    "model.layers": "sequence",
}


def small_llama(layers=2):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))


def fit(model, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    data = torch.Generator().manual_seed(0)  # every rank sees the same batches
    for _ in range(steps):
        tokens = ((torch.randint(64, (2, 1), generator=data) + torch.arange(16)) % 64).to(model.device)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train(world, model, steps=20, sequence_parallel=True):
    """The sharded model's losses, checked against those of one process."""
    alone = fit(copy.deepcopy(model).to(world.device), steps)
    tw.nn.parallelize(model.to(world.device), world, PLAN, sequence_parallel=sequence_parallel)
    sharded = fit(model, steps)
    torch.testing.assert_close(sharded, alone, rtol=1e-4, atol=0)
    return sharded


def main():
    losses, _ = tw.spawn(train, ranks=2, args=(small_llama(),))
    for step, loss in enumerate(losses, 1):
        print(f"step {step:2}  loss {loss:.4f}")
    print("Both ranks' losses match those of one process.")


if __name__ == "__main__":
    main()
