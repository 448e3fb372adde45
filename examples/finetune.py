"""Fine-tune a language model on three ranks, save it, and load it unsharded: `python examples/finetune.py`.

It needs the `transformers` extra, and no GPU.
"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewire as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Tilewire overlaps each GEMM with its communication."


def finetune(world, model, tokens, folder, steps):
    """The loss before each step, and that of the saved model."""
    tw.nn.parallelize(model.to(world.device), world, gather_logits=False)
    optimizer, tokens, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), tokens.to(world.device), []
    for _ in range(steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        tw.nn.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(folder)  # every rank calls it, and one writes
    with torch.no_grad():
        return [*losses, model(tokens, labels=tokens).loss.item()]


def unsharded_loss(folder, tokens):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss.item()


def main():
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        losses, *_ = tw.spawn(finetune, ranks=3, args=(model, tokens, folder, 2))
        loaded = unsharded_loss(folder, tokens)
    print("Losses on 3 ranks:", ", ".join(f"{loss:.4f}" for loss in losses))
    print(f"Loss of the saved model in one process: {loaded:.4f}")
    torch.testing.assert_close(loaded, losses[-1], rtol=1e-3, atol=0)


if __name__ == "__main__":
    main()
