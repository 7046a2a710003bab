"""Random functions of whole arrays, each of which must give the same in chunks as it does whole.

`operations` has what a function is made of, `programs` draws one, and `checking` compares it.
"""
