"""CheckFreq's crash test: save two known banks, let a person pull the plug, and check what is left.

A *bank* here is a dictionary of large random tensors, drawn from a fixed seed.
"""

from durabench.commands.checkfreq.banks import CrashTest
from durabench.commands.checkfreq.checking import check
from durabench.commands.checkfreq.saving import save

__all__ = ["CrashTest", "check", "save"]
