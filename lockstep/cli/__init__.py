"""The `lockstep` command and its subcommands."""
