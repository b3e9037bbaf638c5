"""The training loop with its engine and metrics. It trains any Task, and does not depend on faces."""
