"""Two ways to watch a program's system calls: seccomp notification and ptrace."""
