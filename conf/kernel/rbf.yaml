# The Gaussian kernel: exponential spectrum.
defaults:
  - kernel_schema
  - _self_

name: rbf
