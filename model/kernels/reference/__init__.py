"""The back end in plain torch, which the tuned back ends are tested against."""
