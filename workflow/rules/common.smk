# The tasks are known before the first job runs. These helpers find a job's task by the folder that it makes.

import sys

from pipeline.graph.workflow import Workflow

PREPAD = Workflow(workflow, config)

from pipeline.files import STORE, content_key
from pipeline.graph.build import READY, log_path
from pipeline.storage.artifacts import RECEIPT

RESULTS = PREPAD.build.artifacts.results
DATASETS = PREPAD.build.config.datasets
UPLOAD = PREPAD.build.config.upload
UPLOADED = f"uploaded-{content_key(UPLOAD)}"


def published(name):
    """A dataset's last folder. Until that is known, a checkpoint raises, and Snakemake asks again later."""
    PREPAD.plan_once()
    if not PREPAD.is_planned(name):
        if (model := DATASETS[name].like) in DATASETS and not PREPAD.build.workspaces[name].graph.tasks:
            checkpoints.ready.get(dataset=model, key=published(model).name)
        for task in PREPAD.waiting_for(name):
            checkpoints.listings.get(key=task.key)
    return PREPAD.published(name)


def dataset(name, file=RECEIPT):
    """What a rule depends on if it trains on this dataset."""
    if PREPAD.is_planned(name):
        return str(published(name) / file)
    return lambda wildcards: str(published(name) / file)


def folder_of(stage):
    return f"{STORE if PREPAD.stages[stage].is_shared else '{dataset}'}/{stage}/{{key}}"


def artifact(stage, file=RECEIPT):
    return str(RESULTS / folder_of(stage) / file)


def about(stage, question):
    """A function of a job's wildcards, from a function of its stage and its task."""
    return lambda wildcards: question(*PREPAD.job(folder_of(stage).format(**wildcards)))
