"""What every other package stands on: errors, seeds, memory, files, checkpoints, processes."""
