"""Choosing, from held-out data, what a policy takes from types, history and links."""
