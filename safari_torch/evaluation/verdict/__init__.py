"""The parts of the estimate from a log: rows, features, regressions, errors and checks."""
