"""The places in which a subject writes: a directory, or a scratch filesystem in an image file."""
