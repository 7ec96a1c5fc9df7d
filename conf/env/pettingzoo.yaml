# Any ParallelEnv: env.factory=module:callable, with env.kwargs.*
defaults:
  - /hydra/schema/pettingzoo@_here_
