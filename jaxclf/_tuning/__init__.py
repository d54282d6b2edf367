"""Sizes and thresholds chosen by measurement, in a module for each model."""
