"""Statistics over every record of a dataset, in one pass and in bounded memory."""
