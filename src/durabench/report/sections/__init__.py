"""Turns the analysis into titled sections of plain text and tables."""
