"""Two ways to watch the system calls of a program.

Seccomp notification (``notify``) stops a call before it runs, and can make it fail. It works almost
everywhere, but it never sees a call's result. The live and block engines use it, through
``interceptor``. ptrace (``ptrace``) stops a call both before and after it runs, which the model
engine needs, but containers often forbid it.

Both take their calls from ``table``, build their filter with ``seccomp``, and read a stopped
thread with ``stopped``.
"""
