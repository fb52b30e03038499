"""The HTTP server: routes, authentication, request bodies and streaming."""
