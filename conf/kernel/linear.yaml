# The normalised linear kernel: finite spectrum.
defaults:
  - kernel_schema
  - _self_

name: linear
