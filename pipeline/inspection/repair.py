"""Mark damaged artifacts, so that the next build makes them again."""

from pathlib import Path

import msgspec

from pipeline.build.artifacts import RECEIPT, Artifacts
from pipeline.build.housekeeping import build_lock
from pipeline.build.recipe import STORE, project_root, read_recipe
from pipeline.config import Config, Dataset
from pipeline.errors import DatasetError
from pipeline.files import file_fault
from pipeline.inspection.verification import damaged_files, first_use_shards
from pipeline.loading.folders import LocalFolder


def condemn(folder: LocalFolder) -> tuple[list[str], Path, Config]:
    """The faults found, and the folder and config to build with."""
    manifest, results = folder.manifest(), folder.home.parent
    if folder.home.name != manifest.name or not (results / STORE).is_dir():
        raise DatasetError("Only a dataset that lies where it was built can be repaired.\nCopy it again from there.")
    artifacts, faults = Artifacts(results), damaged_files(folder, manifest)
    dataset, root, place = msgspec.convert(manifest.config, Dataset), results.parent, results.name
    folders = [f"{manifest.name}/{made}" for made in first_use_shards(folder, manifest)]
    if not file_fault(folder.home, manifest.recipe, read=True):  # The build writes a damaged recipe again by itself.
        recipe = read_recipe(folder.home / manifest.recipe.path)
        dataset, root, place = recipe.dataset, project_root(folder.home, recipe), recipe.results
        folders += recipe.by_folder
    with build_lock(results):
        for each in folders:
            if (artifacts.path(each) / RECEIPT).exists() and (fault := artifacts.fault(each, read=True)):
                artifacts.void(each)
                faults += [] if any(known.endswith(fault.rsplit("../", 1)[-1]) for known in faults) else [fault]
    return list(dict.fromkeys(faults)), root, Config(datasets={manifest.name: dataset}, results=place)
