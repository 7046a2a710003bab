"""jaxcau beside its peers: `python -m benchmarks`. Each module's `run` yields rows of one table."""

import os

# Importing NetKet would otherwise switch the whole process to float64.
os.environ["NETKET_ENABLE_X64"] = "0"
