"""Ranks: finding them, starting them, watching them and shutting them down together."""
