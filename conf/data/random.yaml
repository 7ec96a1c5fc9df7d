# Uniformly random actions.
defaults:
  - /hydra/schema/logged@_here_
  - _self_

name: random
