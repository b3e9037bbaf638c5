"""Using trained models: finding, cropping and embedding faces."""
