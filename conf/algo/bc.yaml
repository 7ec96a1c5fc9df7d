# Behaviour cloning.
defaults:
  - bc_schema
