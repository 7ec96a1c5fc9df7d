# Your own log, at data.path.
defaults:
  - /hydra/schema/file@_here_
