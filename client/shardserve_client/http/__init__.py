"""Reading from servers: connections, retries and resuming."""
