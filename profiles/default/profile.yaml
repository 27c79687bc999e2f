# Snakemake reads this by itself. Artifacts have content keys and are sealed atomically, so its own records of
# provenance and of unfinished jobs could only cause needless work.
rerun-triggers: [mtime]
ignore-incomplete: true
drop-metadata: true
# The workflow takes an flock instead, which a killed build does not leave behind.
nolock: true
scheduler: greedy
# Without this, each `run:` block would start a second Snakemake.
force-use-threads: true
quiet: [host, reason]
