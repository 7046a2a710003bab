"""What a way is, and the table of them. It knows nothing of plans.

In goes one equation. Out come its *ways*: the axes along which it can be computed a piece at a
time. For `x.sum(1)` of a matrix there are two:

    Way([0], [0])         some rows of `x` give the same entries of the result
    Way([1], [SUMMED])    some columns give a part of it, and the parts are added up

Read `way` first. `families` has the rule of each primitive, and `chunks` what a rule sees of the
piece that it is to compute.
"""
