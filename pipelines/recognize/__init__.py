"""Training a face recognition model: the task, its config, fine-tuning and distillation."""
