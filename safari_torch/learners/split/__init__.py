"""Splitting like agents between actions, where the team does better that way."""
