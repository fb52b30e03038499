"""A small process beside each rank, which turns every fault into one named end for all of them.

It holds no torch and does no work of the step, so it acts whatever has become of its rank.
"""
