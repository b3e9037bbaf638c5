"""How detectors are scored: average precision and landmark error."""
