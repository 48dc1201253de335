"""From what the user asked for, to a plan, to a result file.

``run``, ``crash``, ``audit``, ``plug check`` and pytest each build a ``Plan``, and share all that follows.
"""
