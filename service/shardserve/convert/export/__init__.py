"""Writing a view of a dataset out again."""
