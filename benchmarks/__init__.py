"""jaxclf beside its installed peers: ``python -m benchmarks --help``."""
