"""Lightning: python examples/with_lightning.py results/intents

Lightning adds no sampler to a `ShardLoader`, sets its epoch, and keeps its state in checkpoints.
"""

import argparse

import lightning
import torch
from classifier import Classifier
from torch.nn.functional import cross_entropy

from pipeline import Batch, ShardLoader


class Task(lightning.LightningModule):
    def __init__(self, dataset: str) -> None:
        super().__init__()
        self.dataset, self.model = dataset, Classifier.for_dataset(ShardLoader(dataset))

    def train_dataloader(self) -> ShardLoader:
        # Made in this hook, as the processes have joined their group by now.
        return ShardLoader(self.dataset, device=self.device)

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss = cross_entropy(self.model(**batch.arguments_for(self.model)), batch.label, reduction="sum")
        return loss * self.trainer.world_size / batch.step_totals.examples

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.005)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()
    lightning.Trainer(max_epochs=2, devices=options.devices, logger=False).fit(Task(options.dataset))
