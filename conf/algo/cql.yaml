# Conservative Q-learning; algo.team=false makes agents learn independently.
defaults:
  - /hydra/schema/cql@_here_
