"""The Triton back end.

Reduction orders depend on the model alone, so a row's bits do not depend on the batch. No kernel is
specialised on a count that varies with the batch, except that GEMMs have a second shape for small
batches, which sums in the same order.
"""
