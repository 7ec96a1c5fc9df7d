# The paper's task: agents spread out to cover landmarks.
defaults:
  - navigation_schema
