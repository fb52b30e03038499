"""Units of memory, and how sizes are written for people."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# The bytes in one value of each type.
FLOAT16_BYTES = 2
FLOAT32_BYTES = 4
FLOAT64_BYTES = 8
INT32_BYTES = 4
INT64_BYTES = 8


def format_bytes(size: int) -> str:
    """Write a size in the largest unit that it fills, such as "1.50 GiB"."""
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size) >= unit:
            return f"{size / unit:.2f} {name}"
    return f"{size} B"
