# TD3+BC, a baseline for amounts.
defaults:
  - /hydra/schema/td3bc@_here_
