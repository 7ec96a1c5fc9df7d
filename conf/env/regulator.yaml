# A linear-quadratic mean-field task. Its actions are amounts, and its optimum is exact.
defaults:
  - /hydra/schema/regulator@_here_
