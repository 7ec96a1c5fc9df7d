# Conservative Q-learning; algo.team=false makes agents learn independently.
defaults:
  - cql_schema
