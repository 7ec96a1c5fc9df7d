# Value decomposition networks. It learns online.
defaults:
  - /hydra/schema/online@_here_
  - _self_

name: vdn
