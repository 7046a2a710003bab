"""Random programs, each of which must give the reference's answer or a documented error.

`python -m tests.random_layers --help` describes the long search.

    strategies   draws a program, as plain data
    programs     what that data means, and which axes each call must pool over
    evaluation   the arithmetic and the JAX transformations, which both sides share
    reference    pooling by named axes, and Python loops; no jaxcau
    product      the same program, run by jaxcau
    errors       which errors are documented, and for which programs
    checking     one program's verdict
    shrinking    a smaller program that fails in the same way
"""
