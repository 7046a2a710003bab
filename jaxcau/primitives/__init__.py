"""Each primitive's meaning, parameters and types. Their rules are in `jaxcau.rules`."""
