"""Shard a language model over three ranks and generate with it: `python examples/generate.py`.

It needs the `transformers` extra, and no GPU. Each rank gets one of the model's three key-value heads.
"""

import threading

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewire as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAN = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], "colwise"),
    **dict.fromkeys(["o_proj", "down_proj"], "rowwise"),
}

loading = threading.Lock()  # in split mode ranks are threads, and loading a model changes torch's globals


def generate(world, name, prompt, length):
    """Up to `length` greedy tokens after the tokens `prompt`, checked against the unsharded model's."""
    with loading:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(world.device)
    ids = torch.tensor([prompt], device=world.device)

    def complete():
        tokens = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=False
        )
        return tokens[0, len(prompt) :].tolist()

    unsharded = complete()
    tw.nn.parallelize(model, world, PLAN)
    sharded = complete()
    assert sharded == unsharded, f"the sharded model gave {sharded}, and the unsharded one {unsharded}"
    return sharded


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    tokens, *_ = tw.spawn(generate, ranks=3, args=(MODEL, prompt, 16))
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"All 3 ranks generated the unsharded model's {len(tokens)} tokens.")


if __name__ == "__main__":
    main()
