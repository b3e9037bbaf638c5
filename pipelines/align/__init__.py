"""From photos to aligned crops, across ranks."""
