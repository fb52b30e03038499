"""The front end: the process that turns HTTP and text into requests for rank 0.

It loads no model code. A request goes through `http/app.py`, `service.py`, its protocol's endpoint
and `preprocess.py` to `engine_client.py`. Its tokens come back through `text/output.py` as events,
which the protocol's reply puts into words.
"""
