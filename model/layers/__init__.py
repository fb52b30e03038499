"""The layers that model families are put together from."""
