"""Faults of a network mount, made while the real writer saves through a real client.

Loses: all that the client had not sent, and in a power cut all that the server had not written out.
Leaves out: a cut inside one request to the server, and writes that the server's drive reorders.
"""
