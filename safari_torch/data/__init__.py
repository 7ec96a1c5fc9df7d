"""Logs: the one in-memory type, its checks and its file formats."""
