"""Running a function on a batch that no single vmap, or no single array, holds.

- A chunked function goes from `graph` through `cuts` and `plan` to `run`: open its calls, find how
  each equation is cut (from the table in `ways`), order the work into passes, and run those.
  `stream` runs them from the host instead. `loops` rewrites the graph first, to save memory.
  `fit` calls all of these, and searches under a limit.
  `opaque` adds what `vmap_chunked` knows about code with no rule.
- `kinds` maps over unlike objects. A reader of chunking never has to open it.
"""
