"""The report's plots. Shape, hatch or a label tells whatever colour tells."""
