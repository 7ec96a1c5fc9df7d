# Episodes from a trained COMA policy, which is cached.
defaults:
  - /hydra/schema/coma_log@_here_
