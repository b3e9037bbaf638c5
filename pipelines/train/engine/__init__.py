"""DeepSpeed around a network: mixed precision, compilation, the gradient exchange and the optimiser."""
