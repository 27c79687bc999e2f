"""Lightning and Accelerate, written as their users write them, on one process and on two."""

import json

import pytest

from tests.project import sentences

FIELDS = {"text": {"type": "text"}, "y": {"type": "label"}, "score": {"type": "number"}}
ROWS = list(range(41))

# Each script notes what it is served as lines of: name, epoch, the step's examples, the batch's rows.
NOTING = """
import json, sys, torch
from torch.utils.data import DataLoader
from pipeline import MixedLoader, ShardDataset, ShardLoader

def note(name, epoch, batch):
    rows = [row for row in batch.row.tolist() if row >= 0]
    with open("seen.jsonl", "a") as file:
        file.write(json.dumps([name, epoch, batch.step_totals.examples, rows]) + "\\n")

def loaders():
    plain = lambda: ShardLoader("results/data")
    return {
        "loader": plain(),
        "mix": MixedLoader({"a": plain()}, {"a": 1}),
        "dataset": ShardDataset("results/data").dataloader(),
        "wrapped": DataLoader(ShardDataset("results/data"), shuffle=sys.argv[1] == "1"),
    }
"""
LIGHTNING = """
import lightning

class Task(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.layer = name, torch.nn.Linear(1, 1)

    def step(self, name, batch):
        note(name, self.current_epoch, batch)
        assert batch.score.dtype == torch.bfloat16 and batch.y.dtype == torch.int64
        self.log("mean", batch.row.double().mean(), on_epoch=True)
        return self.layer(batch.score[:, None]).sum()

    def training_step(self, batch):
        return self.step(self.name, batch)

    def validation_step(self, batch):
        self.step(f"{self.name} validated", batch)

    def predict_step(self, batch):
        note(f"{self.name} predicted", 0, batch)
        return batch.row

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
for (name, loader), other in zip(loaders().items(), loaders().values()):  # made before the process group
    trainer = lightning.Trainer(max_epochs=4, devices=int(sys.argv[1]), precision="bf16-true", **quiet)
    trainer.fit(Task(name), loader)
    (metrics,) = trainer.validate(Task(name), other, verbose=False)
    assert sys.argv[1] != "1" or abs(metrics["mean"] - 20) < 0.2, metrics
    trainer.predict(Task(name), other)
"""
ACCELERATE = """
from accelerate import Accelerator

made, accelerator = loaders(), Accelerator()
for name, loader in made.items():
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
    for epoch in range(4):
        for batch in loader:
            note(name, epoch, batch)
            accelerator.backward(model(batch.score[:, None]).sum())
"""


def served(project, script, processes):
    """By name and epoch: the batches, as the step's examples and the batch's rows."""
    records = [{"text": text, "y": row % 3, "score": row} for row, text in enumerate(sentences(len(ROWS)))]
    project.build(project.write("a.jsonl", records), FIELDS, batching={"batch_size": 5})
    project.python(project.write("train.py", NOTING + script), processes, processes=processes)
    found = {}
    for name, epoch, *batch in map(json.loads, (project.root / "seen.jsonl").read_text().splitlines()):
        found.setdefault(name, {}).setdefault(epoch, []).append(batch)
    return found


def assert_whole_epochs(epochs, count, processes):
    assert len(epochs) == count
    for batches in epochs.values():
        assert sorted(row for _, rows in batches for row in rows) == ROWS
        assert sum(examples for examples, _ in batches) == processes * len(ROWS)
    assert len({str([rows for _, rows in batches]) for batches in epochs.values()}) == count


@pytest.mark.parametrize("processes", [1, 2])
def test_lightning_trains_validates_and_predicts_on_every_row_once(project, processes):
    found = served(project, LIGHTNING, processes)
    for name in ("loader", "mix", "dataset", "wrapped"):
        assert_whole_epochs(found[name], 4, processes)
        assert_whole_epochs(found[f"{name} validated"], 1, processes)
        assert_whole_epochs(found[f"{name} predicted"], 1, processes)


@pytest.mark.parametrize("processes", [1, 2])
def test_accelerate_prepares_each_kind_of_loader(project, processes):
    found = served(project, ACCELERATE, processes)
    for name in ("loader", "mix", "dataset", "wrapped"):
        assert_whole_epochs(found[name], 4, processes)


def test_ranks_of_one_model_replica_get_the_same_batches(project):
    script = """
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
groups = [torch.distributed.new_group([each]) for each in range(2)]  # Tensor parallelism over both processes.
for batch in ShardLoader("results/data", process_group=groups[rank]):
    note(rank, 0, batch)
"""
    found = served(project, script, 2)
    assert_whole_epochs(found[0], 1, 1)
    assert found[0] == found[1]
