mechanism: dp_sgd
