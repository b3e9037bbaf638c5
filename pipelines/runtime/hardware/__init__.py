"""The machine's GPUs, memory and number formats."""
