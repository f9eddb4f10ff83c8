"""What every room uses: the config, errors, notes, files, signals and the machine."""
