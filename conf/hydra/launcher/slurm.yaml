# One Slurm job for each run, requeued when it is pre-empted or runs out of time.
defaults:
  - submitit_slurm

timeout_min: 240
max_num_timeout: 20
signal_delay_s: 120
cpus_per_task: 4
gpus_per_node: 1
mem_gb: 16
