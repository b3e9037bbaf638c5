"""Erasing a person from all that svface has written. Nothing here needs torch."""
