"""Transforms: the operator's own functions, which worker processes apply to decoded batches."""
