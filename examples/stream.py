"""Online learning on a stream with concept drift, one small batch at a time.

`step` returns a batch's loss before the update, so the stream also serves as the test set. The
target function changes halfway. A network that continues training recovers, and a snapshot taken
before the change does not.

    python examples/stream.py
"""

import numpy as np

import hadamard as hd

BATCH_COUNT, LOG_INTERVAL = 4000, 500


def generate_batches(rng):
    """Yield batches of 1 to 16 readings from three sensors, with their targets."""
    for index in range(BATCH_COUNT):
        gain = 1.0 if index < BATCH_COUNT // 2 else -0.5
        x = rng.uniform(-1, 1, (rng.integers(1, 17), 3))
        yield x, np.sin(2 * x[:, 0]) + gain * x[:, 1] * x[:, 2] + rng.normal(0, 0.02, len(x))


def main():
    net = hd.Network([3, 32, 32, 1], activation="gelu", seed=0)
    optimizer = hd.Adam(3e-3)
    snapshot = None
    losses = []
    print("batches    online  snapshot")
    for x, y in generate_batches(np.random.default_rng(0)):
        loss = net.step(x, y, optimizer=optimizer, clip_norm=1.0)
        losses.append((loss, loss if snapshot is None else snapshot.cost(x, y)))
        if net.steps == BATCH_COUNT // 2:
            snapshot = net.to(net.backend)
        if net.steps % LOG_INTERVAL == 0:
            online_loss, snapshot_loss = np.mean(losses, axis=0)
            print(f"{net.steps:7}  {online_loss:8.4f}  {snapshot_loss:8.4f}")
            losses.clear()


if __name__ == "__main__":
    main()
