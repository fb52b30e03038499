"""What a trainer can do to a running server: pause it, put it to sleep, and change its weights."""
