"""Tells the user about a plan. Nothing here changes one.

In goes a `Plan`. Out comes text, such as `pass 1: pools sum; stores nothing`.

Read `explaining` first, which is the text of `explain`. `whole_arrays` finds what is held whole and
warns of it, `refusing` has the error when nothing fits, and `wording` writes sizes and lists.
"""
