# Learned features, plus an RBF kernel on the raw state.
defaults:
  - /hydra/schema/kernel@_here_
  - _self_

name: deep
