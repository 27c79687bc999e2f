"""Fine-tune or pretrain a Hugging Face causal language model, with Accelerate.

python examples/language_model.py results/chats --model HuggingFaceTB/SmolLM2-135M-Instruct
accelerate launch examples/language_model.py results/pretraining

Without --model, a tiny Llama starts from random weights. The dataset may be packed or padded.
"""

import argparse

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, LlamaConfig

from pipeline import ShardLoader, causal_lm_inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--model")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    accelerator = Accelerator()
    # The loader shards itself, so it does not go through `prepare`, which would shard it again.
    ranks = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
    loader = ShardLoader(options.dataset, device=accelerator.device, **ranks)
    torch.manual_seed(0)
    if options.model:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    else:
        (field,) = loader.manifest.fields.values()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=field.vocabulary.size, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5 if options.model else 3e-3)
    model, optimizer = accelerator.prepare(model, optimizer)

    for epoch in range(options.epochs):
        loader.set_epoch(epoch)
        summed, tokens = torch.zeros((), device=accelerator.device), 0
        for batch in loader:
            # Each rank's summed loss over the supervised tokens of all ranks: every token weighs the same.
            count = max(batch.step_totals.tokens, 1)
            loss = model(**causal_lm_inputs(batch, model), num_items_in_batch=count).loss
            optimizer.zero_grad()
            accelerator.backward(loss * accelerator.num_processes)
            optimizer.step()
            summed, tokens = summed + loss.detach() * count, tokens + batch.step_totals.tokens
        accelerator.print(f"epoch {epoch}: loss {accelerator.reduce(summed, 'sum') / tokens:.3f} on {tokens} tokens")


if __name__ == "__main__":
    main()
