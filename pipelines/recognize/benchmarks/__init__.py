"""Running a model through the evaluation protocols."""
