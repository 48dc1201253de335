"""Times saves, cold restores, and the raw speed of the storage, each in a child process."""
