"""Train a small tagger, and score its tags in source order: python examples/tagger.py results/places

The dataset needs `words` and `tags` fields, with `align: first`, and a `valid` split. Scoring needs seqeval.
"""

import argparse

import torch
from seqeval.metrics import f1_score
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pipeline import Batch, ShardLoader


class Tagger(nn.Module):
    def __init__(self, tokens: int, classes: int, size: int = 64) -> None:
        super().__init__()
        self.embedding, self.context = nn.Embedding(tokens, size), nn.Conv1d(size, 2 * size, 5, padding="same")
        self.output = nn.Linear(2 * size, classes)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, words_ids: Tensor, words_mask: Tensor) -> Tensor:
        embedded = self.embedding(words_ids) * words_mask[..., None]
        return self.output(self.context(embedded.transpose(1, 2)).relu().transpose(1, 2))


def trained(train: ShardLoader, epochs: int) -> Tagger:
    torch.manual_seed(0)
    fields = train.manifest.fields
    model = Tagger(fields["words"].vocabulary.size, len(fields["tags"].classes))
    optimizer = torch.optim.Adam(model.parameters(), 0.004, fused=True)
    for _ in range(epochs):
        for batch in train:
            optimizer.zero_grad()
            cross_entropy(model(**batch.arguments_for(model)).flatten(0, 1), batch.tags.flatten()).backward()
            optimizer.step()
    return model


def by_word(numbers: Tensor, batch: Batch, classes: list[str]) -> list[list[str]]:
    """From a class for each token to the name of the class of each word's first token."""
    rows = zip(numbers.gather(1, batch.words_word_starts).tolist(), batch.words_word_lengths.tolist(), strict=True)
    return [[classes[number] for number in row[:words]] for row, words in rows]


def tag_split(model: Tagger, loader: ShardLoader) -> tuple[list[list[str]], list[list[str]]]:
    """The true and the predicted tags of each sentence, in the order of the file."""
    classes, rows, true, predicted = loader.manifest.fields["tags"].classes, [], [], []
    for batch in loader:
        rows += batch.row.tolist()
        true += by_word(batch.tags, batch, classes)
        predicted += by_word(model(**batch.arguments_for(model)).argmax(2), batch, classes)
    return loader.in_source_order(rows, true), loader.in_source_order(rows, predicted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()

    valid = ShardLoader(options.dataset, "valid")
    model = trained(ShardLoader(options.dataset, "train"), options.epochs)
    print(f"F1 {f1_score(*tag_split(model, valid)):.4f}")
    batch = valid.encode([{"words": "The ferry leaves London at noon"}])
    print(*by_word(model(**batch.arguments_for(model)).argmax(2), batch, valid.manifest.fields["tags"].classes)[0])


if __name__ == "__main__":
    main()
