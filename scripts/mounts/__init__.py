"""The manual's table of network mounts."""
