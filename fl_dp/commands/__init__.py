"""The subcommands of `fl-dp`, and the deployment demo."""
