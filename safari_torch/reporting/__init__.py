"""What a run shows: TensorBoard curves and pictures."""
