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

    The weights are shares of the steps. With a `temperature` T in their place, each dataset's share of the tokens
    follows its size to the power of 1/T. Each loader runs through its own epochs, so no row repeats before all have
    come. A loop lasts `steps` steps or about `tokens` tokens, by default as many steps as the loaders have together.
    """

    def __init__(
        self,
        loaders: Mapping[str, ShardLoader],
        weights: Mapping[str, float] | None = None,
        *,
        temperature: float | None = None,
        seed: int = 0,
        steps: int | None = None,
        tokens: float | None = None,
        unlike_ids: bool = False,
    ) -> None:
        if (weights is None) == (temperature is None) or not (temperature is None or temperature > 0) or not loaders:
            raise ConfigError("Give loaders, and either weights or a temperature over 0.")
        if tokens is not None and (steps is not None or not 0 < tokens < np.inf):
            raise ConfigError("Give steps or a number of tokens over 0, not both.")
        if weights is not None and (
            weights.keys() != loaders.keys()
            or not all(0 <= w < np.inf for w in weights.values())
            or not sum(weights.values())
        ):
            raise ConfigError(f"Give a weight of 0 or more to each of {list(loaders)}, not {dict(weights)}.")
        if any(loader.accumulate > 1 for loader in loaders.values()):
            raise ConfigError("A mix draws single batches, so its loaders cannot have `accumulate`.")
        if not unlike_ids:
            _refuse_unlike_ids(loaders)
        self._loaders, self._seed, self._steps = dict(loaders), seed, steps
        self._weights, self._temperature, self._tokens = weights, temperature, tokens
        self._sizes = np.array([max(loader.tokens_an_epoch, 1) for loader in loaders.values()], float)
        self._running: dict[str, Iterator[Batch]] = {}
        self._epoch = self._step = 0
        self._looked, self._before_look = False, dict[str, Any]()

    @property
    def _tokens_a_step(self) -> np.ndarray:
        """Asked at each use, as it follows the number of ranks."""
        return self._sizes / np.array(list(map(len, self._loaders.values())))

    @property
    def _shares(self) -> np.ndarray:
        """Of the steps."""
        if self._weights is None:
            weights = (self._sizes / self._sizes.max()) ** (1 / (self._temperature or 1)) / self._tokens_a_step
        else:
            weights = np.array([self._weights[name] for name in self._loaders], float)
        return np.asarray(weights / weights.sum())

    def __len__(self) -> int:
        if self._steps is not None:
            return self._steps
        if self._tokens is not None:
            return max(1, round(self._tokens / (self._shares @ self._tokens_a_step)))
        return sum(map(len, self._loaders.values()))

    @property
    def epoch(self) -> int:
        """The loop that is under way or, between two, the next."""
        return self._epoch

    def _schedule(self) -> np.ndarray:
        # Evenly spaced points, moved on by the golden ratio each loop, give even a tiny weight its share in time.
        points = (hashed_order(len(self), self._seed, self._epoch) + (0.5 + 0.6180339887 * self._epoch) % 1) / len(self)
        return np.searchsorted(np.cumsum(self._shares)[:-1], points, "right")

    def _next_from(self, name: str) -> Batch:
        while (batch := next(self._running.get(name, iter(())), None)) is None:
            self._running[name] = iter(self._loaders[name])
        batch.drawn_from = name
        return batch

    def __iter__(self) -> Iterator[Batch]:
        follows_look = self._looked
        if self._before_look:  # As in `ShardLoader`, one look is undone.
            self.load_state_dict(self._before_look)
        if self._step >= len(self):  # Lightning stops at the last batch, and never asks for more.
            self._epoch, self._step = self._epoch + 1, 0
        self._looked, self._before_look = True, {} if follows_look else self.state_dict()
        names = list(self._loaders)
        for choice in self._schedule()[self._step :].tolist():
            batch = self._next_from(names[choice])
            self._step += 1
            yield batch
            self._looked, self._before_look = False, {}
        self._epoch, self._step = self._epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        position = {"seed": self._seed, "epoch": self._epoch, "step": self._step, "steps": len(self)}
        return position | {"loaders": {name: loader.state_dict() for name, loader in self._loaders.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if list(state.get("loaders", ())) != list(self._loaders):
            raise DatasetError(
                f"This state is of a mix of {list(state.get('loaders', ()))}, not {list(self._loaders)}."
            )
        for name, loader in self._loaders.items():
            loader.load_state_dict(state["loaders"][name])
        self._seed, self._epoch, self._step, self._steps = (state[key] for key in ("seed", "epoch", "step", "steps"))
        self._running, self._looked, self._before_look = {}, False, {}


def _refuse_unlike_ids(loaders: Mapping[str, ShardLoader]) -> None:
    meanings: dict[str, tuple[str, Any]] = {}
    for name, loader in loaders.items():
        manifest = loader.manifest
        for output in manifest.splits[loader.split].layout.outputs:
            info, key = manifest.fields.get(output.field), manifest.rename.get(output.key, output.key)
            if info and (info.classes or (info.vocabulary and output.key.endswith(("_ids", "labels")))):
                meaning = info.vocabulary.bare_file.checksum if info.vocabulary else info.classes
                first, known = meanings.setdefault(key, (name, meaning))
                if known != meaning:
                    raise ConfigError(
                        f"{first} and {name} differ in vocabulary or classes: an id in {key} would mean two things.\n"
                        "Build both with the same tokenizer and `classes`. If that is meant, pass unlike_ids=True."
                    )
