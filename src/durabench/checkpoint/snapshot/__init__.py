"""Jobs that run in epochs, and resume from any of them. Users import ``durabench.snapshot``."""
