# The Matérn kernel of smoothness 5/2: polynomial spectrum.
defaults:
  - /hydra/schema/kernel@_here_
  - _self_

name: matern
