"""The report's plots. Whatever a colour shows, a shape, a hatch or a label shows too."""
