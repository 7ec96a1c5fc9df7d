"""The default learner. `learner.py` reads top to bottom, and names the other files' jobs."""
