"""The subcommands of `fl-dp`. Each module has `main(arguments) -> exit code`."""
