# prepad build --workflow-profile slurm, or snakemake --workflow-profile workflow/profiles/slurm
# Needs the `slurm` extra, and a working directory that all nodes share.
executor: slurm
jobs: 200
cores: 800
latency-wait: 60
# A job that is killed or preempted runs again. Its artifact is whole or absent, so that is safe.
retries: 2
# default-resources: {slurm_partition: cpu, slurm_account: my_project}

# A workflow profile replaces profiles/default, so its settings stand here again.
rerun-triggers: [mtime]
ignore-incomplete: true
drop-metadata: true
nolock: true
scheduler: greedy
force-use-threads: true
