"""`ShardLoader`: iterate over a split, epoch by epoch, and resume anywhere."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed

from pipeline.errors import ConfigError, DatasetError
from pipeline.loading.batch import Batch
from pipeline.loading.delivery import Delivery
from pipeline.loading.folders import DEFAULT_CACHE_GB, open_folder
from pipeline.loading.steps import Steps
from pipeline.loading.stored_split import StoredSplit
from pipeline.loading.transfer import usable_device


class ShardLoader:
    """Batches of one split of a built dataset. See docs/loading.md.

    Each `for` loop serves a new epoch, unless `set_epoch` or `load_state_dict` has said where it starts.
    """

    def __init__(
        self,
        path: str | Path,
        split: str = "train",
        *,
        shuffle: bool | None = None,
        seed: int = 0,
        device: torch.device | str | int = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        regroup: bool = False,
        preload: bool = False,
        time_major: bool = False,
        cache_dir: str | Path | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
    ) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            world_size = torch.distributed.get_world_size() if world_size is None else world_size
            rank = torch.distributed.get_rank() if rank is None and world_size > 1 else rank
        if rank is None and (world_size or 1) > 1:
            raise ConfigError("With world_size, give rank too, or initialise torch.distributed first.")
        self._stored = StoredSplit(open_folder(path, cache_dir, cache_gb), split)
        self.manifest, self.split, self.device = self._stored.manifest, split, usable_device(device)
        self.rank, self.world_size = rank or 0, 1 if world_size is None else world_size
        self._steps = Steps(self._stored, shuffle, seed, self.rank, self.world_size, regroup)
        self._delivery = Delivery(self._steps, self.device, time_major=time_major, preload=preload)
        self._start(0)

    def _start(self, epoch: int) -> None:
        self._epoch = epoch
        self._earlier: list[list[int]] = []  # this epoch's stretches at other world sizes: [world size, steps]
        self._delivered = 0  # steps since those
        self._begun = self._finished = self._restored = False

    @property
    def epoch(self) -> int:
        """The epoch that is under way or, between two, the next."""
        return self._epoch + self._finished

    @property
    def sampler(self) -> "ShardLoader":
        """Lightning and many training loops call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. A position restored within that epoch is kept."""
        if self._restored and epoch == self._epoch:
            self._finished = False
        else:
            self._start(int(epoch))

    def __len__(self) -> int:
        """The steps of a whole epoch at this world size, on every rank. A resumed epoch has fewer left."""
        return len(self._steps)

    def __iter__(self) -> Iterator[Batch]:
        if self._begun or self._finished:
            self._start(self._epoch + 1)
        self._begun, self._restored = True, False
        own = self._earlier  # If another loop takes over, this one stops counting.
        for batch in self._delivery.stream(self._steps.table(self._epoch, own)[self._delivered :], self._epoch):
            self._delivered += self._earlier is own
            yield batch
        self._finished |= self._earlier is own

    def _settings(self) -> dict[str, Any]:
        steps = self._steps
        return {"seed": steps.seed, "shuffle": steps.shuffle, "regroup": steps.regroup}

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. It counts the batches that have been handed out, not those on their way."""
        taken = [*self._earlier, *([[self.world_size, self._delivered]] if self._delivered else [])]
        position = {"epoch": self._epoch, "taken": taken, "finished": self._finished}
        return {
            "dataset": self._stored.identity,
            "shards_at_once": self._stored.shards_at_once,
            "shards": len(self._stored.split.shards) if self._stored.shards_at_once else None,
            **self._settings(),
            **position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on where the state was saved, with its seed, shuffle and regroup, at any world size."""
        if state.get("dataset") != self._stored.identity:
            raise DatasetError(
                f"This state is not of split {self.split!r} of {self.manifest.name} as it is built now.\n"
                "Build it from the earlier data and config again, or start an epoch afresh with set_epoch."
            )
        # A remote split that does not fit its cache is shuffled in groups of shards.
        own = self.state_dict()
        if (
            any(state.get(key, own[key]) != own[key] for key in ("shards_at_once", "shards"))
            and state["taken"]
            and not state["finished"]
        ):
            raise DatasetError(
                "This state was saved with another cache_gb or shard size, which gives another order.\nUse the same."
            )
        self._steps.restore(**{key: state[key] for key in self._settings()})
        self._start(int(state["epoch"]))
        self._earlier = [[int(world_size), int(steps)] for world_size, steps in state["taken"]]
        if self._earlier and self._earlier[-1][0] == self.world_size:
            self._delivered = self._earlier.pop()[1]
        self._finished, self._restored = bool(state["finished"]), True

    def largest_batches(self) -> Iterator[Batch]:
        """The few batches that need most memory. Train a step on each first, to run out of it now or never."""
        return (self._delivery.one(self._steps.alone(batch)) for batch in self._steps.largest())

    def origins(self, rows: Any) -> list[tuple[str, int] | None]:
        """The file and line of each of `batch.row`; None for filler."""
        return self._stored.origins(torch.as_tensor(rows).flatten().tolist())
