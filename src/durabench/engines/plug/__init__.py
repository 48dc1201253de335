"""Real power cuts: save until the machine or its storage dies, and check once it is back.

A cut loses whatever the real drive loses. Nobody can choose the moment, and each pull of the plug is a
single crash state.
"""
