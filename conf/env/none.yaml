# No simulator: learn from data=file alone.
defaults:
  - /hydra/schema/none@_here_
