"""Kills and I/O errors, done to the real writer on the user's own target.

Each crash state takes a run of its own, in which the writer's calls are paused one by one. A fault is
placed by the writer's progress and never by a timer, so a busy machine gets the same states.
"""
