# Load: from raw files to tokens, shapes and a plan.


rule count_tokens:
    """Count the words or characters in one part of the training split."""
    input:
        needs=needs_of("counts"),
        downloads=downloads_of("counts"),
    output:
        receipt_of("counts"),
    log:
        log_of("counts"),
    threads: ask("counts", "threads", CORES)
    resources:
        mem_mb=ask("counts", "mem_mb"),
        runtime=ask("counts", "runtime_minutes"),
    params:
        job=job_of("counts"),
    message:
        "{params.job}"
    run:
        run_job(params.job, threads, log, input.downloads)


rule fit_vocabulary:
    """Merge the counts and write a tokenizer.json."""
    input:
        needs=needs_of("vocabularies"),
    output:
        receipt_of("vocabularies"),
    log:
        log_of("vocabularies"),
    threads: ask("vocabularies", "threads", CORES)
    resources:
        mem_mb=ask("vocabularies", "mem_mb"),
        runtime=ask("vocabularies", "runtime_minutes"),
    params:
        job=job_of("vocabularies"),
    message:
        "{params.job}"
    run:
        run_job(params.job, threads, log)


rule tokenize:
    """Read one part of a split and store its examples, unpadded."""
    input:
        needs=needs_of("tokens"),
        downloads=downloads_of("tokens"),
    output:
        receipt_of("tokens"),
    log:
        log_of("tokens"),
    priority: 1  # while the workers still hold the tokenizer
    threads: ask("tokens", "threads", CORES)
    resources:
        mem_mb=ask("tokens", "mem_mb"),
        runtime=ask("tokens", "runtime_minutes"),
    params:
        job=job_of("tokens"),
    message:
        "{params.job}"
    run:
        run_job(params.job, threads, log, input.downloads)


rule shape_info:
    """Join the parts' lengths into one [N, K] array."""
    input:
        needs=needs_of("shapes"),
    output:
        receipt_of("shapes"),
    log:
        log_of("shapes"),
    threads: 1
    resources:
        mem_mb=ask("shapes", "mem_mb"),
        runtime=ask("shapes", "runtime_minutes"),
    params:
        job=job_of("shapes"),
    message:
        "{params.job}"
    run:
        run_job(params.job, threads, log)


rule plan_batches:
    """Group the examples into batches, and the batches into shards."""
    input:
        needs=needs_of("plans"),
    output:
        receipt_of("plans"),
    log:
        log_of("plans"),
    threads: 1
    resources:
        mem_mb=ask("plans", "mem_mb"),
        runtime=ask("plans", "runtime_minutes"),
    params:
        job=job_of("plans"),
    message:
        "{params.job}"
    run:
        run_job(params.job, threads, log)
