"""The operations that model code is written against, and their back ends."""
