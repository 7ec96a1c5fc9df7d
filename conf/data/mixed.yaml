# The reference, with all, 70% or 10% of an episode's actions made random.
defaults:
  - /hydra/schema/logged@_here_
  - _self_

name: mixed
