"""Lightning: python examples/with_lightning.py results/intents

Lightning adds no sampler to a `ShardLoader`, sets its epoch, and keeps its state in checkpoints.
"""

import argparse

import lightning
import torch
from classifier import Classifier
from torch.nn.functional import cross_entropy

from pipeline import ShardLoader


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = cross_entropy(self.model(**batch.arguments_for(self.model)), batch.label, reduction="sum")
        return loss * self.trainer.world_size / batch.step_totals.examples

    def validation_step(self, batch):
        right = self.model(**batch.arguments_for(self.model)).argmax(1) == batch.label
        self.log("right", right.sum().float(), reduce_fx="sum", sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.005)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()
    train, test = ShardLoader(options.dataset, "train"), ShardLoader(options.dataset, "test")
    trainer = lightning.Trainer(max_epochs=2, devices=options.devices, logger=False)
    trainer.fit(Task(Classifier.for_dataset(train)), train, test)
