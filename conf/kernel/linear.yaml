# The normalised linear kernel: finite spectrum.
defaults:
  - /hydra/schema/kernel@_here_
  - _self_

name: linear
