"""The temporary folders that durabench writes in, and their removal even after a SIGKILL."""
