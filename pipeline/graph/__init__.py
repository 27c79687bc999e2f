"""From a config to tasks, and the two ways to run them: as Snakemake's jobs, and in the calling process."""
