"""Moving bytes to and from storage: durable replacement, direct I/O, buffers and locks."""
