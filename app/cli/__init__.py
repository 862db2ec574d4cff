"""The subcommands of `tailrace`."""
