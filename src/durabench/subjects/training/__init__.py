"""A user's training script as a subject, with no adapter and no check to write.

``launch`` runs the script with a ``probe`` inside, which counts optimizer steps and tells when a
checkpoint is finished. ``rehearsal`` makes the runs that are never crashed. ``script`` judges a crash
state by running the script again, and ``values`` compares the checkpoint that it ends with.
"""
