# The reference, with all, 70% or 10% of an episode's actions made random.
defaults:
  - logged_schema
  - _self_

name: mixed
