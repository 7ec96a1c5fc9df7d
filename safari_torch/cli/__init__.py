"""The commands: Hydra configs in, run folders out."""
