# Learned features, plus an RBF kernel on the raw state.
defaults:
  - kernel_schema
  - _self_

name: deep
