"""Trains a surrogate model of a slow simulation, and solves an inverse problem with its Jacobian.

The simulation computes the range and peak height of a ball thrown with air drag. A network learns
it from samples. Newton's method on the network's Jacobian then finds the speed and angle for a
target range and height, and the simulation verifies them.

    python examples/surrogate.py
"""

import numpy as np

import hadamard as hd

GRAVITY, DRAG, TIME_STEP = 9.81, 0.02, 0.01  # m/s², 1/m, s
# A throw is a speed in m/s and an angle in degrees.
MIN_THROW, MAX_THROW = np.array([10.0, 15.0]), np.array([50.0, 75.0])


def simulate_throws(throws):
    """Return the range and the peak height, in meters, for each row's speed and angle."""

    def compute_acceleration(velocity):
        return -DRAG * np.hypot(*velocity) * velocity - [[0], [GRAVITY]]

    speed, angle = throws[:, 0], np.radians(throws[:, 1])
    velocity = speed * np.array([np.cos(angle), np.sin(angle)])
    position, distance, height = np.zeros_like(velocity), np.zeros(len(throws)), 0.0
    while (position[1] >= 0).any():
        midpoint_velocity = velocity + TIME_STEP / 2 * compute_acceleration(velocity)
        next_position = position + TIME_STEP * midpoint_velocity
        is_landing = (position[1] >= 0) & (next_position[1] < 0)
        ground_intercept = position[0] - position[1] * midpoint_velocity[0] / midpoint_velocity[1]
        distance[is_landing] = ground_intercept[is_landing]
        position, velocity = (
            next_position,
            velocity + TIME_STEP * compute_acceleration(midpoint_velocity),
        )
        height = np.maximum(height, position[1])
    return np.stack([distance, height], axis=1)


def main():
    rng = np.random.default_rng(0)
    throws = rng.uniform(MIN_THROW, MAX_THROW, (4096, 2))
    test_throws = rng.uniform(MIN_THROW, MAX_THROW, (256, 2))

    # With `standardize`, predictions and the Jacobian are in the data's original units.
    net = hd.Network([2, 48, 48, 2], activation="silu", standardize=True, seed=0)
    epochs = 200
    schedule = hd.Cosine(0.01, steps=epochs * len(throws) // 128)
    net.fit(
        throws, simulate_throws(throws), epochs=epochs, batch_size=128, optimizer=hd.Adam(schedule)
    )
    error = np.sqrt(np.mean((net.predict(test_throws) - simulate_throws(test_throws)) ** 2))
    print(f"Test RMSE: {error:.3f} m")

    step_size = 0.1
    differences = [
        simulate_throws(test_throws + offset) - simulate_throws(test_throws - offset)
        for offset in step_size * np.eye(2)
    ]
    expected_jacobian = np.stack(differences, axis=2) / (2 * step_size)
    residual = net.jacobian(test_throws) - expected_jacobian
    error = np.linalg.norm(residual) / np.linalg.norm(expected_jacobian)
    print(f"Relative error of the Jacobian against central differences: {error:.1%}")

    target, throw = np.array([45.0, 12.0]), (MIN_THROW + MAX_THROW) / 2
    for _ in range(6):
        throw -= np.linalg.solve(net.jacobian(throw)[0], net.predict(throw)[0] - target)
    distance, height = simulate_throws(throw[None])[0]
    print(f"Throw for a range of {target[0]:g} m and a height of {target[1]:g} m:", end=" ")
    print(f"{throw[0]:.1f} m/s at {throw[1]:.1f} degrees")
    print(f"Simulated range {distance:.2f} m, height {height:.2f} m")


if __name__ == "__main__":
    main()
