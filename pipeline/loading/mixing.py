"""`MixedLoader`: several datasets by weight."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.batching.ordering import hashed_order
from pipeline.errors import ConfigError, DatasetError
from pipeline.loading.batch import Batch
from pipeline.loading.loader import ShardLoader


class MixedLoader:
    """Each step comes from one loader, the same on every rank, which `batch.drawn_from` names.

    The weights are shares of the steps. Each loader runs through its own epochs, so no row repeats before all have
    come. A loop lasts `steps` steps, by default as many as the loaders have together, and the next goes on from there.
    """

    def __init__(
        self,
        loaders: Mapping[str, ShardLoader],
        weights: Mapping[str, float],
        *,
        seed: int = 0,
        steps: int | None = None,
    ) -> None:
        if (
            weights.keys() != loaders.keys()
            or not all(0 <= w < np.inf for w in weights.values())
            or not sum(weights.values())
        ):
            raise ConfigError(f"Give a weight of 0 or more to each of {list(loaders)}, not {dict(weights)}.")
        self._loaders, self._seed = dict(loaders), seed
        self._borders = np.cumsum([weights[name] for name in loaders]) / sum(weights.values())
        self._length = sum(map(len, loaders.values())) if steps is None else steps
        self._running: dict[str, Iterator[Batch]] = {}
        self._epoch = self._step = 0

    def __len__(self) -> int:
        return self._length

    @property
    def epoch(self) -> int:
        """The loop that is under way or, between two, the next."""
        return self._epoch

    def _schedule(self) -> np.ndarray:
        # Evenly spaced points, moved on by the golden ratio each loop, give even a tiny weight its share in time.
        points = (
            hashed_order(self._length, self._seed, self._epoch) + (0.5 + 0.6180339887 * self._epoch) % 1
        ) / self._length
        return np.searchsorted(self._borders[:-1], points, "right")

    def _next_from(self, name: str) -> Batch:
        while (batch := next(self._running.get(name, iter(())), None)) is None:
            self._running[name] = iter(self._loaders[name])
        batch.drawn_from = name
        return batch

    def __iter__(self) -> Iterator[Batch]:
        names = list(self._loaders)
        for choice in self._schedule()[self._step :].tolist():
            batch = self._next_from(names[choice])
            self._step += 1
            yield batch
        self._epoch, self._step = self._epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        position = {"seed": self._seed, "epoch": self._epoch, "step": self._step, "steps": self._length}
        return position | {"loaders": {name: loader.state_dict() for name, loader in self._loaders.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if list(state.get("loaders", ())) != list(self._loaders):
            raise DatasetError(
                f"This state is of a mix of {list(state.get('loaders', ()))}, not {list(self._loaders)}."
            )
        for name, loader in self._loaders.items():
            loader.load_state_dict(state["loaders"][name])
        self._seed, self._epoch, self._step, self._length = (state[key] for key in ("seed", "epoch", "step", "steps"))
        self._running = {}
