# Optuna, maximising `objective`. Give the space as overrides: 'algo.beta=interval(0,3)'.
defaults:
  - optuna

direction: maximize
n_trials: 20
n_jobs: 1
sampler:
  seed: 0
