"""`ShardLoader`: iterate over a split, epoch by epoch, and resume anywhere."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.errors import DatasetError
from pipeline.loading.batch import Batch
from pipeline.loading.reader import SplitReader


class ShardLoader(SplitReader):
    """Batches of one split of a built dataset. See docs/loading.md.

    Each `for` loop serves a new epoch, unless `set_epoch` or `load_state_dict` has said where it starts.
    """

    batch_sampler = None  # Lightning asks.

    def _reset(self, epoch: int = 0) -> None:
        self._epoch = epoch
        self._taken: list[list[int]] = []  # this epoch's stretches: [world size, batches a rank, accumulate]
        self._begun = self._finished = self._restored = False
        self._before_look: dict[str, Any] | None = None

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
        self._undo_look()
        if self._restored and epoch == self._epoch:
            self._finished = False
        else:
            self._reset(int(epoch))
        self._looked = False

    def __len__(self) -> int:
        """The batches of a whole epoch at this world size, on every rank. A resumed epoch has fewer left."""
        return self.batches_a_rank

    _looked = False  # whether the last loop ended at its first batch, as `next(iter(loader))` does

    def _undo_look(self) -> None:
        if self._before_look:
            vars(self).update(self._before_look, _before_look=None)

    def __iter__(self) -> Iterator[Batch]:
        follows_look = self._looked
        self._undo_look()
        position = ("_epoch", "_taken", "_begun", "_finished", "_restored")
        before = {name: getattr(self, name) for name in position}
        if self._begun or self._finished:
            self._reset(self._epoch + 1)
        # One look is undone. A second in a row is not, or a loop of looks would see one batch for ever.
        self._begun, self._restored, self._looked = True, False, True
        self._before_look = None if follows_look else before
        world_size, earlier, own = self.world_size, self._taken, [self.world_size, 0, self.accumulate]
        if earlier and earlier[-1][::2] == own[::2]:
            earlier, own = earlier[:-1], list(earlier[-1])
        self._taken = taken = [*earlier, own]
        table = self._steps.table(self._epoch, world_size, earlier)
        for batch in self._delivery.stream(table, own[1], self._epoch, self.rank):
            own[1] += 1
            yield batch
            if self._taken is taken:  # Otherwise another loop has taken over.
                self._looked, self._before_look = False, None
        if self._taken is taken:
            self._finished, self._looked, self._before_look = True, False, None

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. It counts the batches that have been handed out, not those on their way."""
        taken = [list(stretch) for stretch in self._taken if stretch[1]]
        return self.settings() | {"epoch": self._epoch, "taken": taken, "finished": self._finished}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on where the state was saved, with its seed, shuffle and regroup, at any world size and `accumulate`."""
        own, afresh = self.settings(), "start an epoch afresh with set_epoch."
        if state.get("dataset") != own["dataset"]:
            raise DatasetError(
                f"This state is not of split {self.split!r} of {self.manifest.name} as it is built now.\n"
                f"Build it from the earlier data and config again, or {afresh}"
            )
        taken = [list(map(int, stretch)) for stretch in state["taken"]]
        if taken and not state["finished"]:
            if any(state.get(key, own[key]) != own[key] for key in ("shards_at_once", "shards")):
                raise DatasetError(
                    "This state has another cache_gb or shard size, and so another order.\nUse the same."
                )
            if state["shuffle"] and any(len(stretch) == 2 and stretch[0] > 1 for stretch in taken):
                problem = "prepad 0.2 saved this state in mid-epoch, and dealt batches to ranks in another way."
                raise DatasetError(f"{problem}\nFinish the epoch with that release, or {afresh}")
        self._steps.changed(**{key: state[key] for key in ("seed", "shuffle", "regroup")})
        self._reset(int(state["epoch"]))
        self._taken, self._table = [[*stretch, 1][:3] for stretch in taken], None
        self._finished, self._restored, self._looked = bool(state["finished"]), True, False

    def largest_batches(self) -> Iterator[Batch]:
        """The few batches that need most memory. Train a step on each first, to run out of it now or never."""
        return (self._delivery.one(self._steps.alone(batch)) for batch in self._steps.largest())
