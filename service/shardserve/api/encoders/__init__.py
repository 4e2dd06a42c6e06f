"""The formats in which a stream of batches is sent."""
