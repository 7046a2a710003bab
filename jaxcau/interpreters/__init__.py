"""Running a function on a batch that no single vmap, or no single array, holds.

A chunked function goes one way through these packages, and each imports only from those above it:

    graph     a jaxpr               ->  a flat graph, with models of its memory and work
    ways      one equation          ->  the axes along which it can be computed in pieces
    cuts      a graph and its axes  ->  steps on chunks
    plan      steps                 ->  passes over the rows, and what each stores
    loops     a graph               ->  the same function, with loops that hold less
    run       passes                ->  compiled loops. `stream` runs them from Python instead.
    fit       calls all of these, and under a limit does so again for what is still too large

`opaque` adds what `vmap_chunked` knows about code with no rule. `kinds` maps over unlike objects,
and a reader of chunking never has to open it. docs/glossary.md has the words that recur.
"""
