# Uniformly random actions.
defaults:
  - logged_schema
  - _self_

name: random
