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
        command=ask("shards", "command"),
        label=ask("shards", "label"),
    message:
        "{params.label}"
    shell:
        "{params.command:q} {threads} {log:q}"
