"""Encoders that widen a state: by an agent's type, its history and its linked neighbours."""
