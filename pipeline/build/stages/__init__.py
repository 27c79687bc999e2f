"""One module a stage. Each is a function from files to files, which ends by sealing its artifact."""

from importlib import import_module

from pipeline.build.recipe import Task
from pipeline.build.workspace import Workspace

_FUNCTIONS = {
    "counts": "vocabulary.count_tokens",
    "vocabularies": "vocabulary.make_vocabulary",
    "tokens": "tokenize.tokenize",
    "shapes": "shapes.shape_info",
    "plans": "plan.plan_split",
    "shards": "write.write_shards",
    "published": "publish.publish",
}


def run_task(workspace: Workspace, task: Task) -> None:
    """Make an artifact, unless another process does so first."""
    with workspace.artifacts.making(task.folder) as is_needed:
        if is_needed:
            module, function = _FUNCTIONS[task.stage].split(".")
            getattr(import_module(f"{__name__}.{module}"), function)(workspace, task)
