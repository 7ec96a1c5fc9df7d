"""Gradient descent on small networks, shared by the default learner and the baselines."""
