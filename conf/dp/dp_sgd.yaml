mechanism: dp_sgd
noise_multiplier: 1.0
