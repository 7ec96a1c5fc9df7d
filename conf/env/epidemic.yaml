# An SIS epidemic, with an exact optimum.
defaults:
  - epidemic_schema
