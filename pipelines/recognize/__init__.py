"""Face recognition: the training task, its config, and embedding."""
