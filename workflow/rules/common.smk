# The tasks are known before the first job runs. These helpers find a job's task by the folder that it makes.

import sys

from pipeline.graph.workflow import Workflow

PREPAD = Workflow(workflow, config)

from pipeline.files import STORE, content_key
from pipeline.graph.build import log_path
from pipeline.storage.artifacts import RECEIPT

RESULTS = PREPAD.build.artifacts.results
DATASETS = PREPAD.build.config.datasets
UPLOAD = PREPAD.build.config.upload
UPLOADED = f"uploaded-{content_key(UPLOAD)}"


def dataset(name, file=RECEIPT):
    """What a rule depends on if it trains on this dataset."""

    def once_listed(wildcards):
        for task in PREPAD.waiting_for(name):
            checkpoints.listings.get(key=task.key)
        return str(PREPAD.published(name) / file)

    return once_listed if PREPAD.waiting_for(name) else once_listed(None)


def folder_of(stage):
    return f"{STORE if PREPAD.stages[stage].is_shared else '{dataset}'}/{stage}/{{key}}"


def artifact(stage, file=RECEIPT):
    return str(RESULTS / folder_of(stage) / file)


def about(stage, question):
    """A function of a job's wildcards, from a function of its stage and its task."""
    return lambda wildcards: question(*PREPAD.job(folder_of(stage).format(**wildcards)))
