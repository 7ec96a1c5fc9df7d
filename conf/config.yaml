# Defaults and types live in safari_torch/cli/schema.py.
defaults:
  - job_schema
  # A group can override only those above it: env=none implies data=file, and algo=paper kernel=rbf.
  - data: medium
  - env: navigation
  - kernel: deep
  - algo: safari
  - _self_
  - experiment: null
  - arm: null
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: disabled

hydra:
  job:
    chdir: false
  # The trainer writes the config itself, once it knows that the folder is free.
  output_subdir: null
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${identity:}
