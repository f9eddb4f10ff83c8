"""How long `fl-dp epsilon` takes from a cold start, calibration included."""

import subprocess
import sys
import time

CASES = [
    "dp.target_epsilon=3",
    "dp=update_laplace dp.target_epsilon=3",
    "dp.trust=distributed clients.dropout=0.1 dp.target_epsilon=3",
    "dp.trust=central dp.target_epsilon=0.1 rounds=10000",
    "dp.trust=central dp.target_epsilon=1000 dp.adaptive.enabled=true",
    "dp.trust=central dp.bands=4 dp.target_epsilon=3",
    "dp.trust=central clients.count=100000000 clients.per_round=10000 dp.target_epsilon=1",
    "dp=dp_sgd data=fashion_mnist clients.count=1 train.batch_size=256 dp.target_epsilon=3",
    "dp=dp_sgd data=fashion_mnist clients.count=100 partition=dirichlet dp.target_epsilon=3",
]

if __name__ == "__main__":
    for overrides in CASES:
        started = time.perf_counter()
        command = [sys.executable, "-m", "fl_dp", "epsilon", *overrides.split()]
        subprocess.run(command, check=True, capture_output=True)
        print(f"{time.perf_counter() - started:5.1f} s  {overrides}", flush=True)
