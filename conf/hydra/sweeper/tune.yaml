# Optuna, maximising `objective`. Give the space as overrides: 'algo.beta=interval(0,3)'.
defaults:
  - optuna

direction: maximize
n_trials: 20
n_jobs: 1
# A trial that fails is left out, and the study goes on.
max_failure_rate: 1.0
sampler:
  # Sweepers that share a storage would all draw the same values from one seed.
  seed: ${seed_unless:${hydra.sweeper.storage}}
  constant_liar: true
