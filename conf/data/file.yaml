# Your own log, at data.path.
defaults:
  - file_schema
