# The Laplace kernel: polynomial spectrum.
defaults:
  - kernel_schema
  - _self_

name: laplace
