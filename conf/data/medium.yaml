# A poor logging policy with some skill.
defaults:
  - logged_schema
  - _self_

name: medium
