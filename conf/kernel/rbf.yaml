# The Gaussian kernel: exponential spectrum.
defaults:
  - /hydra/schema/kernel@_here_
  - _self_

name: rbf
