"""Running a function on a batch that no single vmap, or no single array, holds.

- `cuts`, `plan` and `run` are the three steps of chunking: find how each equation is cut, order the
  work into passes, and run those. `stream` runs them from the host instead. `opaque` adds what
  `vmap_chunked` knows about code with no rule.
- `kinds` maps over unlike objects. A reader of chunking never has to open it.
"""
