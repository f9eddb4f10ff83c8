mechanism: update_gaussian
