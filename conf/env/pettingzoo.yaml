# Any ParallelEnv: env.factory=module:callable, with env.kwargs.*
defaults:
  - /hydra/schema/pettingzoo@_here_
  - override /data@_global_.data: random
