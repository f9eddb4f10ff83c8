"""From files and Datasets to examples, their splits and their clients."""
