name: dirichlet
