"""Knowledge distillation: the backbone learns to give a teacher's embeddings."""
