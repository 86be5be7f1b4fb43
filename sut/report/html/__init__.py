"""The HTML pages, drawn from stored results alone."""
