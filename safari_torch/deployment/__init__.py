"""Using a policy: on tables of current states, and exported."""
