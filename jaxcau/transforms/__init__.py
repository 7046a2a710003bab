"""Other ways to batch: in chunks, in micro-batches, over merged axes and over unlike objects."""
