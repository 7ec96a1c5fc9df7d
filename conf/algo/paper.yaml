# Algorithm 1 of the paper, exactly.
defaults:
  - /hydra/schema/paper@_here_
