# The reference, with one action in ten made random.
defaults:
  - /hydra/schema/logged@_here_
  - _self_

name: expert
