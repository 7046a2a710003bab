"""From a jaxpr of whole arrays to a `Program` of steps on chunks.

    def f(x, w):                  h = x @ w       cut along its rows
        h = x @ w                 s = sum(h, 0)   each chunk gives a part, and then a total
        return h - h.mean(0)      m = s / N       whole, and small
                                  y = h - m       cut along its rows

Read `ways` first, and then `cutting`, which calls the other modules in order.
"""
