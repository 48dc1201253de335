"""Drop-in classes that make a framework's own checkpoints survive a crash.

There is one module for each framework, and only that module imports it. Each class extends the
framework's class of the same name, and leaves its files in the framework's own format.
"""
