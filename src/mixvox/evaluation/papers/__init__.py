"""The experiments of both papers, and a report that shows the published values beside the measured ones."""
