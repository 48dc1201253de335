"""The live engine's plans for the named faults, one module for each."""
