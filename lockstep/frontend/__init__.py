"""The process that turns HTTP and text into requests for rank 0. It loads no model code."""
