"""Planning, drawing and reading a randomised trial of a policy."""
