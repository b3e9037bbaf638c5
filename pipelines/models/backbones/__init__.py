"""The built-in networks, as plain torch modules."""
