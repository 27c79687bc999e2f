# One rule for each stage. pipeline/stages/ says what they do.

for STAGE in [name for name in PREPAD.stages if name != "listings"]:

    rule:
        name:
            STAGE
        input:
            # Keys decide what is out of date. Modification times must not, except that they tell a rule of the user's.
            receipts=about(STAGE, lambda stage, task: ancient(PREPAD.input_receipts(task))),
            graph=about(STAGE, lambda stage, task: str(RESULTS / stage.graph.path) if stage.name == "published" else []),
        output:
            artifact(STAGE),
        log:
            str(log_path(RESULTS, folder_of(STAGE))),
        priority: int(STAGE == "tokens")  # while the workers still hold the tokenizer
        localrule: STAGE == "published"
        threads: about(STAGE, PREPAD.threads)
        resources:
            mem_mb=about(STAGE, lambda stage, task: stage.mem_mb(task)),
            runtime=about(STAGE, lambda stage, task: stage.minutes(task)),
        params:
            folder=about(STAGE, PREPAD.hand_over),
            label=about(STAGE, lambda stage, task: task.describe(stage.graph.name)),
        message:
            "{params.label}"
        run:
            PREPAD.run(params.folder, threads)


checkpoint listings:
    """Run a hook over a manifest. The files that it names then decide the dataset's other tasks."""
    output:
        artifact("listings"),
    log:
        str(log_path(RESULTS, folder_of("listings"))),
    resources:
        mem_mb=1000,
        runtime=about("listings", lambda stage, task: stage.minutes(task)),
    params:
        folder=about("listings", PREPAD.hand_over),
        label=about("listings", lambda stage, task: task.describe(stage.graph.name)),
    message:
        "{params.label}"
    run:
        PREPAD.run(params.folder, threads)


checkpoint ready:
    """A dataset is published, so those that are `like` it can be planned."""
    input:
        artifact("published"),
    output:
        touch(artifact("published", READY)),
    localrule: True
    message:
        "{wildcards.dataset}: ready"
