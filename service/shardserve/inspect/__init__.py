"""Records as people want to see them: cut to size, searched, and with their media named."""
