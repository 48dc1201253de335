"""The code that a report gives its reader to paste. Importing this package does not import torch."""
