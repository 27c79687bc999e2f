"""Train a small text classifier in plain PyTorch: python examples/classifier.py results/intents

The dataset needs a `text` field, a `label` field and a `test` split.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pipeline import ShardLoader


class Classifier(nn.Module):
    """The mean of a text's embeddings, and a linear layer."""

    def __init__(self, tokens: int, classes: int, size: int = 128) -> None:
        super().__init__()
        self.embedding, self.output = nn.Embedding(tokens, size), nn.Linear(size, classes)
        nn.init.normal_(self.embedding.weight, std=0.05)

    @classmethod
    def for_dataset(cls, loader: ShardLoader) -> "Classifier":
        fields = loader.manifest.fields
        return cls(fields["text"].vocabulary.size, len(fields["label"].classes))

    def forward(self, text_ids: Tensor, text_mask: Tensor, text_lengths: Tensor) -> Tensor:
        summed = (self.embedding(text_ids) * text_mask[..., None]).sum(1)
        return self.output(summed / text_lengths.clamp(min=1)[:, None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    train, test = (ShardLoader(options.dataset, split, device=options.device) for split in ("train", "test"))
    model = Classifier.for_dataset(train).to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for epoch in range(options.epochs):
        train.set_epoch(epoch)
        for batch in train:
            optimizer.zero_grad()
            cross_entropy(model(**batch.arguments_for(model)), batch.label).backward()
            optimizer.step()
        with torch.no_grad():
            right = sum(int((model(**batch.arguments_for(model)).argmax(1) == batch.label).sum()) for batch in test)
        print(f"epoch {epoch}: test accuracy {right / test.manifest.splits['test'].examples:.3f}")


if __name__ == "__main__":
    main()
