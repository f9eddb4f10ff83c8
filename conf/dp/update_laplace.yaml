mechanism: update_laplace
