"""jaxcau beside its peers: `python -m benchmarks`. Each module's `run` yields rows of one table."""
