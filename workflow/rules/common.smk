# Every job is known before the first one runs. These helpers look up a job by the folder that it makes.

import gc
import os
import subprocess
import sys

from pipeline.build import outcome
from pipeline.build.workers import Workers
from pipeline.build.artifacts import RECEIPT
from pipeline.build.recipe import SHARED_STAGES, STORE
from pipeline.build.schedule import Schedule
from pipeline.config.yaml_files import load_config, parse_config
from pipeline.errors import PrepadError, printable
from pipeline.files import content_key

IS_MODULE = not workflow.modifier.is_main_snakefile()
IS_DRY = workflow.output_settings.dryrun


def read_settings():
    if IS_MODULE:
        return parse_config(dict(config))
    # Read here, not with `configfile:`, which would merge config.yaml into a user's --configfile.
    given = workflow.config_settings
    return load_config(*(map(os.path.relpath, given.configfiles or ["config.yaml"])), overrides=dict(given.config))


def make_schedule():
    try:
        schedule = Schedule(read_settings())
        may_write = workflow.is_main_process and schedule.lock(wait=not IS_DRY)
        if may_write and not (IS_DRY or IS_MODULE):
            WORKERS.keep_one_ready()
        schedule.survey()
        if may_write:
            schedule.prepare()
        if may_write and not (IS_DRY or IS_MODULE or any(schedule.pending.values())):
            WORKERS.stop()
            say(outcome.finish(schedule))
        return schedule
    except (PrepadError, OSError) as error:
        say(f"Error: {printable(str(error))}")
        WORKERS.stop()
        os._exit(1)  # Snakemake would add a traceback to any exception.


def say(text):
    print(f"\n{text}\n", file=sys.stderr, flush=True)


CORES = workflow.resource_settings.cores or os.cpu_count()
WORKERS = Workers(CORES if workflow.is_main_process and workflow.local_exec else 1)
SCHEDULE = make_schedule()
RESULTS = str(SCHEDULE.artifacts.results)
REPORT = "report.html"
UPLOADED = f"uploaded-{content_key(SCHEDULE.config.upload)}"


def dataset(name):
    """The file for a rule to depend on if it trains on this dataset."""
    return SCHEDULE.target(name)


def folder_of(stage):
    return f"{STORE if stage in SHARED_STAGES else '{dataset}'}/{stage}/{{key}}"


def receipt_of(stage):
    return f"{RESULTS}/{folder_of(stage)}/{RECEIPT}"


def log_of(step):
    return SCHEDULE.log_path(step, "{dataset}", "{key}")


def job_of(stage):
    return lambda wildcards: SCHEDULE.job(folder_of(stage).format(**wildcards))


def ask(stage, question, *arguments):
    return lambda wildcards: getattr(job_of(stage)(wildcards), question)(*arguments)


def needs_of(stage):
    # Keys decide what is out of date. Modification times must not.
    return lambda wildcards: ancient(job_of(stage)(wildcards).receipts())


def downloads_of(stage):
    return lambda wildcards: [ancient(storage.s3(url)) for url in job_of(stage)(wildcards).remote_files()]


def uploads():
    if not SCHEDULE.config.upload:
        return []
    return [dataset(name).replace(RECEIPT, UPLOADED) for name in SCHEDULE.recipes]


def upload_command(wildcards):
    home, url = (f"{base}/{wildcards.dataset}" for base in (RESULTS, SCHEDULE.config.upload.rstrip("/")))
    return prepad("upload", "--", home, url)


def reports():
    """`snakemake --report` runs no jobs, so the pages that it takes in are written here."""
    pages = [dataset(name).replace(RECEIPT, REPORT) for name in SCHEDULE.recipes]
    if not any(argument.split("=")[0] == "--report" for argument in sys.argv):
        return []
    for name, page in zip(SCHEDULE.recipes, pages):
        if not SCHEDULE.pending[name]:
            subprocess.run(prepad("report", f"--output={page}", "--", f"{RESULTS}/{name}"), check=True)
    return pages


def prepad(*arguments):
    return [sys.executable, "-P", "-m", "pipeline.cli", *arguments]


def report_command(wildcards, output):
    return prepad("report", f"--output={output[0]}", "--", f"{RESULTS}/{wildcards.dataset}")


def run_job(job, threads, log, downloads=()):
    if not job.run(WORKERS, threads, log[0], downloads):
        shell("exit 1")  # Snakemake would add a traceback to an exception of ours.


def start():
    outcome.forget_logs(SCHEDULE)
    # The limiter's timer would hold up the exit by a second, and no setting turns it off.
    if workflow.local_exec and hasattr(workflow.scheduler, "job_rate_limiter"):
        workflow.scheduler.job_rate_limiter = None


def succeed():
    gc.freeze()  # Python would spend 0.3 s collecting the objects of Snakemake as it exits.
    WORKERS.stop()
    say(outcome.finish(SCHEDULE))


def fail():
    WORKERS.stop()
    say(outcome.failures(SCHEDULE))
