"""Box geometry: overlaps and regression losses."""
