"""Datasets: finding their shards, indexing them, and reading records by number."""
