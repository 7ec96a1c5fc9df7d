# The default: team SAFARI, with settings chosen from the log.
defaults:
  - /hydra/schema/safari@_here_
