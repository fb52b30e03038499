"""The Triton back end.

Tile sizes and reduction orders depend on the model alone. No kernel is specialised on a count that
varies with the batch. So one compiled kernel serves every step, and a row's bits do not depend on
the batch.
"""
