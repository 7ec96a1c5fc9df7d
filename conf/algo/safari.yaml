# The default: team SAFARI, with settings chosen from the log.
defaults:
  - safari_schema
