"""Strategies: the ways to save and to resume that durabench times and crashes.

A strategy is a recipe, durabench's own library, an adapter for another library, or a user's class.
"""
