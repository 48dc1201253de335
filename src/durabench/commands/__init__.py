"""The work of the commands that do more, or less, than carry out a plan."""
