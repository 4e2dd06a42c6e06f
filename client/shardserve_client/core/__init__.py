"""What the client and the server share: plans, the schedule, schemas and the wire format."""
