# No simulator: learn from data=file alone.
defaults:
  - none_schema
