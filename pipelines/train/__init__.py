"""The training loop with its engine, checkpoints and metrics. It knows nothing of faces."""
