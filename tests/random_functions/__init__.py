"""Random functions of whole arrays, each of which must give the same in chunks as it does whole.

`python -m tests.random_functions --help` describes the long search.

    operands       what every operation uses
    operations     one for each family of primitive
    higher_order   custom rules, control flow, effects and maps
    long_axes      new axes, loops in loops, and neighbouring rows
    edges          the edges of dtypes and domains, settings, and namesakes
    programs       a program as plain data, and its function
    strategies     draws a program
    tools          runs its function in chunks
    memory         the law of memory
    checking       one program's verdict, and shrinking
    worker         a process for the long search
"""
