name: mnist_5k
