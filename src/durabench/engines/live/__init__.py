"""Faults done to the real writer, on the user's own target."""
