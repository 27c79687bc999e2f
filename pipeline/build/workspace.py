"""What a stage function is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.build.artifacts import Artifacts
from pipeline.build.digests import Digests
from pipeline.build.recipe import Recipe
from pipeline.errors import InputError
from pipeline.object_store import ObjectStore, is_remote
from pipeline.tokenization.pretrained import COMPANIONS, MODEL, SENTENCEPIECE


@dataclass
class Workspace:
    recipe: Recipe
    root: Path  # what the recipe's paths are relative to
    artifacts: Artifacts
    threads: int = 1
    report: Callable[[float], None] = field(default=lambda done: None)
    downloads: dict[str, str] = field(default_factory=dict)  # where Snakemake has put each remote input
    encoders: dict[str, Any] = field(default_factory=dict)  # that earlier jobs have loaded, by content key
    remarks: list[str] = field(default_factory=list)  # for the job's log

    def local_path(self, path: str) -> str:
        return self.downloads.get(path, path)

    def digests(self) -> Digests:
        return Digests(self.root, self.root / self.recipe.results)

    @contextmanager
    def reading(self, paths: list[str]) -> Iterator[None]:
        with self.digests().unchanged(paths, self.recipe.digests):
            yield
        store = ObjectStore()
        for url in filter(is_remote, paths):
            if (store.digest(url), store.size(url)) != (
                self.recipe.digests[url],
                Path(self.downloads[url]).stat().st_size,
            ):
                raise InputError(f"{url} has changed since the build began.\nRun the build again.")

    def tokenizer_files(self, owner: str) -> dict[str, Path]:
        """The files of a field's tokenizer once it is fitted or prepared, the tokenizer itself first."""
        folder = self.recipe.find("vocabularies", field=owner)[0].folder
        made = {file.path: self.artifacts.path(folder) / file.path for file in self.artifacts.receipt(folder).files}
        files = {name: self.root / path for name, path in self.recipe.tokenizers.get(owner, {}).items()} | made
        return {name: files[name] for name in (MODEL, SENTENCEPIECE, *COMPANIONS) if name in files}

    def source_names(self, split: str) -> list[str]:
        """The raw files of a split, each once, in the order that numbers them."""
        return list(dict.fromkeys(path for part in self.recipe.parts[split] for path in part.paths))
