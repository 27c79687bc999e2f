"""Fine-tune or pretrain a Hugging Face causal language model, with Accelerate.

python examples/language_model.py results/chats HuggingFaceTB/SmolLM2-135M-Instruct
accelerate launch examples/language_model.py results/pretraining openai-community/gpt2 --afresh

The dataset may be packed or padded.
"""

import argparse

import torch
from accelerate import Accelerator
from transformers import AutoConfig, AutoModelForCausalLM

from pipeline import ShardLoader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("model")
    parser.add_argument("--afresh", action="store_true", help="start from random weights")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--accumulate", type=int, default=2, help="batches in a step")
    options = parser.parse_args()

    accelerator = Accelerator()
    loader = ShardLoader(options.dataset, device=accelerator.device, accumulate=options.accumulate)
    torch.manual_seed(0)
    if options.afresh:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3 if options.afresh else 2e-5)
    model, optimizer = accelerator.prepare(model, optimizer)

    for epoch in range(options.epochs):
        summed, tokens = torch.zeros((), device=accelerator.device), 0
        for batch in loader:
            # The batch's summed loss over the supervised tokens of the whole step: every token weighs the same.
            count = max(batch.step_totals.tokens, 1)
            loss = model(**batch.arguments_for(model), num_items_in_batch=count).loss
            accelerator.backward(loss * accelerator.num_processes)
            summed += loss.detach() * count
            if batch.ends_step:
                optimizer.step()
                optimizer.zero_grad()
                tokens += count
        accelerator.print(f"epoch {epoch}: loss {accelerator.reduce(summed, 'sum') / tokens:.3f} on {tokens} tokens")


if __name__ == "__main__":
    main()
