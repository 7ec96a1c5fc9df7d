# Vehicles that must spread over zones to serve demand.
defaults:
  - /hydra/schema/fleet@_here_
