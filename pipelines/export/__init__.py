"""`svface export`: a model as another file, also in float16 or int8."""
