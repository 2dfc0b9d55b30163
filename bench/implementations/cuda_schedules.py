"""`fit` and `fit_many` with an explicit CUDA schedule instead of the default."""

from functools import partial

import hadamard as hd
from bench.implementations.with_hadamard import OPTIMIZERS, create_network, load_data
from bench.timing import Call
from bench.workloads import Workload
from tests.cuda import variants


def prepare_fit(workload: Workload, backend: str, network_count: int, epochs: int) -> Call:
    """`backend` is "cupy", or a name in `tests.cuda.variants`."""
    variants.register_backends()
    template_net = create_network(workload, "numpy" if backend.startswith("emulated") else "cupy")
    nets = [template_net.to(backend) for _ in range(network_count)]
    options = {
        "batch_size": workload.batch_size,
        "optimizer": OPTIMIZERS[workload.optimizer],
        "progress": False,
    }
    call = partial(hd.fit_many, nets, *load_data(workload, template_net.backend), **options)
    call(epochs=epochs)
    return partial(call, epochs=epochs)
