# The reference, with one action in ten made random.
defaults:
  - logged_schema
  - _self_

name: expert
