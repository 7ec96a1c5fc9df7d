# The original COMA, in which each agent acts for itself. It learns online.
defaults:
  - /hydra/schema/online@_here_
  - _self_

name: coma_o
