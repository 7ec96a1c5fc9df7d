"""What policies of format 1 need in order to act. Nothing here learns, and none of it changes."""
