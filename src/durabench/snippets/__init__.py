"""The code of the recipes and of the calls into durabench's library, as text.

A strategy runs this text, and a report prints it for its reader to paste, so the code that is
recommended is the code that was timed and crashed. Importing this package does not import torch.
"""
