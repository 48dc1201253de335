"""The jobs that a strategy does under the named faults, and how each is judged."""
