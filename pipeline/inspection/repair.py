"""Find damaged artifacts, and build them again."""

from contextlib import chdir

import msgspec

from pipeline.errors import DatasetError
from pipeline.files import STORE, file_problem
from pipeline.graph.housekeeping import build_lock
from pipeline.graph.in_process import build
from pipeline.inspection.verification import damaged_files, first_use_shards
from pipeline.loading.folders import LocalFolder
from pipeline.stages.task import read_graph
from pipeline.storage.artifacts import Artifacts


def repair(folder: LocalFolder) -> list[str]:
    """Returns what was wrong."""
    manifest, results = folder.manifest(), folder.home.parent
    if folder.home.name != manifest.name or not (results / STORE).is_dir():
        raise DatasetError("Only a dataset that lies where it was built can be repaired.\nCopy it again from there.")
    artifacts, faults = Artifacts(results), damaged_files(folder, manifest)
    dataset, root, place = manifest.config, results.parent, results.name
    folders = [f"{manifest.name}/{made}" for made in first_use_shards(folder, manifest)]
    if not file_problem(folder.home, manifest.recipe, read=True):  # The build writes a damaged recipe again by itself.
        graph = read_graph(folder.home / manifest.recipe.path)
        dataset, root, place = msgspec.to_builtins(graph.dataset), graph.project_root(folder.home), graph.results
        folders += graph.by_folder
    with build_lock(results):
        for each in folders:
            if artifacts.receipt_path(each).exists() and (fault := artifacts.problem(each, read=True)):
                artifacts.invalidate(each)
                faults += [] if any(known.endswith(fault.rsplit("../", 1)[-1]) for known in faults) else [fault]
    if faults:
        with chdir(root):
            build({"datasets": {manifest.name: dataset}, "results": place}, quiet=True)
    return list(dict.fromkeys(faults))
