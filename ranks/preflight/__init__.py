"""The memory plan. Only `room` looks at the machine; the rest are pure functions."""
