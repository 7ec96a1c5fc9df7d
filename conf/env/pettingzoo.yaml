# Any ParallelEnv: env.factory=module:callable, with env.kwargs.*
defaults:
  - pettingzoo_schema
