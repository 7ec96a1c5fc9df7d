# The normalised neural tangent kernel: polynomial spectrum.
defaults:
  - kernel_schema
  - _self_

name: ntk
