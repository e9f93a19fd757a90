"""Run at the start of a test server's processes, this gives its engine a wrong Triton kernel.

Without a GPU, the engine is also made to choose its kernels as on one. The test has it
interpret them.
"""

import sys


def install():
    from engine.execution.startup import runner
    from engine.kernels.gpu import layers
    from engine.kernels.reference.backend import TorchKernels

    runner.first_kernels = TorchKernels
    right = layers.gated_activation
    layers.gated_activation = lambda *inputs: right(*inputs).roll(1, dims=1)


class BeforeTheEngine:
    """An import hook, so that the processes that run no engine load no torch."""

    def find_spec(self, name, *_):
        if name == "engine.core":
            install()


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, BeforeTheEngine())
