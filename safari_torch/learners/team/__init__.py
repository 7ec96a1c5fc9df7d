"""The stages of the default learner, in the order that `safari.py` runs them."""
