"""What a training job imports: the durable save, the verified load, and the savers built on them.

``format/`` turns objects into checkpoint files and back, ``io/`` moves the bytes, and ``runtime/``
keeps all of that from disturbing the job's own process.
"""
