"""What a worker runs: checkpoints, model code, sampling and the ops beneath them."""
