"""The Triton back end.

Tiles and reduction orders depend on the model alone. Counts that vary with the batch are never
specialised on, so one compiled kernel serves every step, and a row's bits ignore the batch.
"""
