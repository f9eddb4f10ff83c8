"""Our scattering transform against kymatio's, in CPU time on one thread. Exits 1 if ours is slower.

python benchmarks/scattering.py
"""

import sys
import time
from collections.abc import Callable

import torch
from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D
from torch import Tensor

from fl_dp.data.images.scattering import Scattering

SHAPES = [(256, 1, 28, 28), (64, 3, 32, 32), (8, 3, 96, 96), (2, 3, 224, 224)]
BATCH_SIZES = (1, 4, 16, 64)


def milliseconds_an_image(transform: Callable[[Tensor], Tensor], images: Tensor) -> float:
    """At the batch size that suits `transform` best."""
    transform(images[:1])
    times = []
    for size in BATCH_SIZES:
        start = time.process_time()
        for batch in images.split(size):
            transform(batch)
        times.append(time.process_time() - start)
    return 1000 * min(times) / len(images)


def main() -> int:
    torch.set_num_threads(1)
    print("| Image | fl-dp, ms | kymatio, ms | Speed-up |\n|---|---|---|---|")
    slower = False
    for shape in SHAPES:
        images = torch.rand(shape)
        ours = milliseconds_an_image(Scattering(*shape[2:]), images)
        theirs = milliseconds_an_image(ScatteringTorch2D(J=2, shape=shape[2:]), images)
        slower |= ours > theirs
        name = "×".join(map(str, shape[1:]))
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}× |")
    return int(slower)


if __name__ == "__main__":
    sys.exit(main())
