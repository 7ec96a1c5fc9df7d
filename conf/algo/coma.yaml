# COMA, with all agents taking the plurality's action. It learns online.
defaults:
  - /hydra/schema/online@_here_
  - _self_

name: coma
