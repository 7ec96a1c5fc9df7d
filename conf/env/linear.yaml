# A linear mean-field MDP, with an exact optimum.
defaults:
  - linear_schema
