# Behaviour cloning.
defaults:
  - /hydra/schema/bc@_here_
