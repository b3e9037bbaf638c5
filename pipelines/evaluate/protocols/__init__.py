"""Each benchmark's protocol, from embeddings to results."""
