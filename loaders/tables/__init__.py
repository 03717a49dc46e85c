"""From rows of cells, in any file format, to samples."""
