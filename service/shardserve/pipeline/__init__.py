"""From a plan to batches. Nothing here knows of HTTP."""
