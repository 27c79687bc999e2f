"""`pipeline.build`: the tasks one after another in the calling process, each on several threads."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from threadpoolctl import threadpool_limits

from pipeline.errors import ConfigError, DatasetError
from pipeline.graph.build import Build, checked_config, load_config, run_logged
from pipeline.graph.progress import Progress
from pipeline.graph.upload import upload
from pipeline.sources.tables import is_table, saved
from pipeline.stages.base import MAX_THREADS
from pipeline.threads import usable_cores


def build(
    config: Mapping[str, Any] | str | Path, *, threads: int | None = None, quiet: bool = False
) -> dict[str, Path]:
    """Build the datasets of a config, which is a dict or the path of a YAML file. Returns the folder of each.

    A split may be a list of dicts, a pyarrow `Table`, a pandas frame or a `datasets.Dataset`. The cache, the lock
    and the bytes are those of the workflow. Unless `quiet`, progress and a summary go to stderr.
    """
    try:
        settings = msgspec.to_builtins(
            _with_saved_tables(config) if isinstance(config, Mapping) else config, enc_hook=os.fspath
        )
    except (TypeError, RecursionError) as error:
        raise ConfigError(f"A config holds only dicts, lists, strings, paths, numbers and tables: {error}.") from None
    except OSError as error:
        raise DatasetError(f"{error}\nPut that right, and run the build again.") from None
    if not isinstance(settings, dict | str) or not (threads is None or (isinstance(threads, int) and threads > 0)):
        raise ConfigError("build takes a dict or the path of a config file, and 1 or more threads.")
    try:
        whole = Build(load_config(settings) if isinstance(settings, str) else checked_config(settings))
        whole.lock(wait=True)
        with whole.held, own_threads_only():
            _run(whole, threads or usable_threads(), quiet)
    except OSError as error:
        raise DatasetError(f"{error}\nPut that right, and run the build again.") from None
    return {name: whole.artifacts.path(name) for name in whole.workspaces}


def _with_saved_tables(config: Mapping[str, Any]) -> dict[str, Any]:
    def entries(value: Any) -> Any:
        return value.items() if isinstance(value, Mapping) else ()

    results, datasets = Path(config.get("results", "results")), {}
    for name, dataset in entries(config.get("datasets")):
        splits = entries(dataset.get("splits") if isinstance(dataset, Mapping) else None)
        where = f"datasets.{name}.splits"
        paths = {str(split): saved(own, results, f"{where}.{split}") if is_table(own) else own for split, own in splits}
        datasets[name] = {**dataset, "splits": paths} if paths else dataset
    return {**config, "datasets": datasets} if datasets else dict(config)


def _run(whole: Build, threads: int, quiet: bool) -> None:
    names, encoders = list(whole.config.datasets), dict[str, Any]()
    with Progress(whole, None if quiet else sys.stderr):
        while names:
            whole.plan(names)
            whole.prepare(names)
            for workspace, task in whole.pending_tasks():
                run_logged(replace(workspace, threads=min(threads, MAX_THREADS), encoders=encoders), task)
            whole.pending.clear()
            names = [name for name in names if not whole.workspaces[name].graph.is_complete]
    summary = whole.finish()
    if whole.config.upload:
        for name in whole.workspaces:
            upload(whole.artifacts.path(name), f"{whole.config.upload.rstrip('/')}/{name}")
    if not quiet:
        print(summary, file=sys.stderr)


def usable_threads() -> int:
    return min(usable_cores(), MAX_THREADS)


@contextmanager
def own_threads_only() -> Iterator[None]:
    """Keep libraries from starting threads. BLAS would round in another way, and `tokenizers` would warn on a fork."""
    is_set = "TOKENIZERS_PARALLELISM" in os.environ
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        if not is_set:
            os.environ.pop("TOKENIZERS_PARALLELISM", None)
