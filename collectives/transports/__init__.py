"""The ways to reach other ranks: shared memory, Gloo and NCCL."""
