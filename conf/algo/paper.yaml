# Algorithm 1 of the paper, exactly.
defaults:
  - paper_schema
