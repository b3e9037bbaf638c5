"""A class-sharded softmax head."""
