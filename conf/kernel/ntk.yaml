# The normalised neural tangent kernel: polynomial spectrum.
defaults:
  - /hydra/schema/kernel@_here_
  - _self_

name: ntk
