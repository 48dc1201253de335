"""Kills and I/O errors for an audited program, any of whose lines may be an acknowledgement."""
