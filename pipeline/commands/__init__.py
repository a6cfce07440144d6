"""The subcommands of `psembed`."""
