# A linear mean-field MDP, with an exact optimum.
defaults:
  - /hydra/schema/linear@_here_
