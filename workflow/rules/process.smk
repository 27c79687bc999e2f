# Process: from tokens and a plan to shards.


rule write_shards:
    """Pad a range of batches and write them with their masks."""
    input:
        needs=needs_of("shards"),
    output:
        receipt_of("shards"),
    log:
        log_of("shards"),
    threads: ask("shards", "threads", CORES)
    resources:
        mem_mb=ask("shards", "mem_mb"),
        runtime=ask("shards", "runtime_minutes"),
    params:
        job=job_of("shards"),
    message:
        "{params.job}"
    run:
        run_job(params.job, threads, log)
