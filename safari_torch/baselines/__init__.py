"""Learners to compare with, on the same logs, inputs and trainer."""
