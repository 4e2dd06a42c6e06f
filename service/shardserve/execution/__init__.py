"""Running the work that requests cause: threads, memory, shared results and cancellation."""
