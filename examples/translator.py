"""Train a small translator, decode in sorted batches, and score in source order: python examples/translator.py FOLDER

examples/translator.yaml builds the dataset. Scoring needs sacrebleu.
"""

import argparse

import sacrebleu
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pipeline import ShardLoader, masks


class Translator(nn.Module):
    def __init__(self, tokens: int, size: int) -> None:
        super().__init__()
        self.embedding, self.output = nn.Embedding(tokens, size), nn.Linear(size, tokens)
        self.core = nn.Transformer(size, 2, 1, 1, 4 * size, dropout=0.0, batch_first=True)

    def embedded(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.embedding(ids) + masks.sinusoidal_positions(mask, self.embedding.embedding_dim)

    def forward(self, source_ids: Tensor, source_mask: Tensor, decoder_input_ids: Tensor) -> Tensor:
        source = self.embedded(source_ids, source_mask)
        previous = self.embedded(decoder_input_ids, torch.ones_like(decoder_input_ids, dtype=torch.bool))
        padding = {"src_key_padding_mask": ~source_mask, "memory_key_padding_mask": ~source_mask}
        future = ~masks.causal_mask(previous.shape[1], previous.device)
        return self.output(self.core(source, previous, tgt_mask=future, **padding))

    @torch.no_grad()
    def translate(self, source_ids: Tensor, source_mask: Tensor, bos: int, eos: int) -> Tensor:
        """Greedy search."""
        ids = source_ids.new_full((len(source_ids), 1), bos)
        while ids.shape[1] < 2 * source_ids.shape[1] and not (is_done := ids[:, -1] == eos).all():
            best = self(source_ids, source_mask, ids)[:, -1].argmax(1)
            ids = torch.cat([ids, best.masked_fill(is_done, eos)[:, None]], 1)
        return ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()

    torch.manual_seed(0)
    train, valid = ShardLoader(options.dataset, "train"), ShardLoader(options.dataset, "valid")
    vocabulary = train.manifest.fields["target"].vocabulary
    model = Translator(vocabulary.size, 64)
    optimizer = torch.optim.Adam(model.parameters(), 0.004, fused=True)
    for _ in range(options.epochs):
        for batch in train:
            optimizer.zero_grad()
            cross_entropy(model(**batch.arguments_for(model)).flatten(0, 1), batch.labels.flatten()).backward()
            optimizer.step()

    tokenizer = Tokenizer.from_file(f"{options.dataset}/{vocabulary.files[0].path}")
    rows, translations, references = [], [], []
    for batch in valid:
        ids = model.translate(**batch.arguments_for(model.translate, bos=vocabulary.bos_id, eos=vocabulary.eos_id))
        rows += batch.row.tolist()
        translations += tokenizer.decode_batch(ids.tolist())
        references += batch.reference
    translations, references = valid.in_source_order(rows, translations), valid.in_source_order(rows, references)
    print(*translations, sep="\n")
    print(f"BLEU {sacrebleu.corpus_bleu(translations, [references]).score:.1f}")


if __name__ == "__main__":
    main()
