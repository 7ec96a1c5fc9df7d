# The paper's task: agents spread out to cover landmarks.
defaults:
  - /hydra/schema/navigation@_here_
