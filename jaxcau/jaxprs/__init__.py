"""Tools for jaxprs that know nothing of layers or batches."""
