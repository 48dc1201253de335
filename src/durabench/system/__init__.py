"""The operating system as durabench uses it: processes, mounts, system calls and scratch space."""
