"""Small networks and their training, shared by the default learner and the baselines."""
