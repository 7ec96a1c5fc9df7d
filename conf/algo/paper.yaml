# Algorithm 1 of the paper, exactly.
defaults:
  - /hydra/schema/paper@_here_
  - override /kernel@_global_.kernel: rbf
