"""The code that the client and the server share: plans, schemas, the wire format and batches."""
