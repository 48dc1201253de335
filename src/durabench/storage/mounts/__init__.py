"""Network and object-store mounts: those that durabench serves itself, and the user's own."""
