"""Measures how well ``durabench crash`` tells harmful changes to a saver from harmless ones.

``savers/`` holds correct savers, and ``mutants`` changes them one call at a time. ``oracle`` works out
whether each mutant can lose data, and shares no code with durabench. ``score`` compares the two answers.
"""
