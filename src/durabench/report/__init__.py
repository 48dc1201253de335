"""Makes reports from result files alone, so that it works on any machine and never imports torch.

A report is made in four layers, each of which uses only those before it. ``load`` reads and merges the
files. ``analysis`` works out what they show. ``sections`` puts that into the sentences and tables of
``blocks``. ``render`` writes those out for a terminal, a browser, a spreadsheet or a CI server.
"""
