"""The scikit-learn layer: validate, encode labels, call a driver, and explain its status."""
