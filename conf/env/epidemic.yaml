# An SIS epidemic, with an exact optimum.
defaults:
  - /hydra/schema/epidemic@_here_
