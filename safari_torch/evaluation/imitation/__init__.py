"""A short rule that imitates a policy."""
