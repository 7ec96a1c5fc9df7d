# No simulator: learn from data=file alone.
defaults:
  - /hydra/schema/none@_here_
  - override /data@_global_.data: file
