"""Writes sections out for a terminal, a browser, a spreadsheet or a CI server."""
