# The Matérn kernel of smoothness 5/2: polynomial spectrum.
defaults:
  - kernel_schema
  - _self_

name: matern
