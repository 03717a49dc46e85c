"""A run's facts as HTML and SVG, with no script: for notebooks, and for the launcher's pages."""
