"""The programs that run inside the two guests, each as its kernel's first and only process.

A guest boots for every crash state, and each import costs it milliseconds. So this package stands
alone, with relative imports, and keeps to the lightest modules of the standard library.
"""
