"""How often the estimate from a log is right."""
