"""Real power cuts: save until the machine dies, and check after the reboot.

Loses: whatever the real drive loses.
Leaves out: choosing the moment. Each pull of the plug is one crash state.
"""
