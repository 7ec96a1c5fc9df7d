"""Tables with one row for each agent at each step."""
