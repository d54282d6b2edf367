"""The solver of the dual. It runs on NumPy arrays or under a trace, and knows nothing of labels."""
