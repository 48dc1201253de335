"""Each module here defines the command of its name. ``app`` finds them all."""
