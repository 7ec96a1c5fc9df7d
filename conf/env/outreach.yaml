# Whom to call each week, with a bound on the best return. Give the learner algo.budget.
defaults:
  - /hydra/schema/outreach@_here_
