"""The public surface, listed as literals and compared with the product.

A test here fails if something listed has gone, and also if something is there that is not listed.
An addition needs a line in its list. Anything else that changes a list breaks somebody's client,
script or dashboard. When Python names change, only `internals.py` should have to follow.
"""
