"""SOAP and Levenberg–Marquardt for a tanh network, in plain NumPy and without the library."""

import numpy as np


def run_forward(parameters, x):
    """Return the input of each layer, then the output."""
    activations, layer_count = [x], len(parameters) // 2
    for number in range(1, layer_count + 1):
        z = activations[-1] @ parameters[f"dense{number}.weight"].T
        z = z + parameters[f"dense{number}.bias"]
        activations.append(z if number == layer_count else np.tanh(z))
    return activations


def compute_gradients(parameters, x, y):
    *inputs, output = run_forward(parameters, x)
    delta, gradients = (output - y) / len(x), {}
    for number, a in reversed(list(enumerate(inputs, start=1))):
        gradients[f"dense{number}.weight"] = delta.T @ a
        gradients[f"dense{number}.bias"] = delta.sum(axis=0)
        delta = delta @ parameters[f"dense{number}.weight"] * (1 - a**2)
    return gradients


def train_with_soap(parameters, batches, lr, frequency, max_size, beta=0.95):
    """The first moment is kept in the original coordinates, as in the paper."""
    parameters = dict(parameters)
    means = {key: np.zeros_like(value) for key, value in parameters.items()}
    squares, covariances, bases = dict(means), {}, {}
    for key, value in parameters.items():
        for axis, size in enumerate(value.shape if value.ndim == 2 else ()):
            if size <= max_size:
                covariances[key, axis], bases[key, axis] = np.zeros((size, size)), np.eye(size)

    def rotate(key, array, inverse=False):
        for axis in range(array.ndim):
            if (key, axis) in bases:
                basis = bases[key, axis].T if inverse else bases[key, axis]
                array = np.moveaxis(np.tensordot(array, basis, (axis, 0)), -1, axis)
        return array

    for step, (x, y) in enumerate(batches, start=1):
        gradients, correction = compute_gradients(parameters, x, y), 1 - beta**step
        for key, gradient in gradients.items():
            means[key] = beta * means[key] + (1 - beta) * gradient
            squares[key] = beta * squares[key] + (1 - beta) * rotate(key, gradient) ** 2
            direction = rotate(key, means[key]) / (np.sqrt(squares[key] / correction) + 1e-8)
            parameters[key] = parameters[key] - lr / correction * rotate(key, direction, True)
        is_refresh_due = step % frequency == 0 or (step < frequency and step.bit_count() == 1)
        for (key, axis), basis in bases.items():
            factor = np.moveaxis(gradients[key], axis, 0)
            covariance = beta * covariances[key, axis] + (1 - beta) * factor @ factor.T
            covariances[key, axis] = covariance
            if is_refresh_due:
                eigenvalues = np.diag(basis.T @ covariance @ basis)
                order = np.argsort(-eigenvalues, kind="stable")
                shifted = covariance + 1e-6 * eigenvalues.max() * np.eye(len(basis))
                bases[key, axis] = np.linalg.qr(shifted @ basis[:, order]).Q
                squares[key] = np.take(squares[key], order, axis)
    return parameters


def train_with_levenberg_marquardt(parameters, x, y, weights, l2, iteration_count):
    """The Jacobian comes from complex steps, and each step from a dense least-squares problem."""
    boundaries = np.cumsum([value.size for value in parameters.values()])[:-1]
    is_weight = np.concatenate([[k.endswith("weight")] * v.size for k, v in parameters.items()])

    def unflatten(vector):
        parts = zip(parameters.items(), np.split(vector, boundaries), strict=True)
        return {key: part.reshape(value.shape) for (key, value), part in parts}

    def compute_residuals(vector):
        errors = run_forward(unflatten(vector), x)[-1] - y
        errors = errors * np.sqrt(weights / weights.sum())[:, None]
        return np.concatenate([errors.ravel(), np.sqrt(l2) * vector[is_weight]])

    vector, damping = np.concatenate([value.ravel() for value in parameters.values()]), 0.1
    identity = np.eye(len(vector))
    for _ in range(iteration_count):
        residuals, increase = compute_residuals(vector), 2
        jacobian = np.stack(
            [compute_residuals(vector + 1e-30j * e).imag * 1e30 for e in identity], 1
        )
        mean_diagonal = np.sum(jacobian[: y.size] ** 2) / len(vector)
        while True:
            system = np.vstack([jacobian, np.sqrt(damping * mean_diagonal) * identity])
            step = np.linalg.lstsq(system, np.concatenate([residuals, 0 * vector]))[0]
            if np.sum(compute_residuals(vector - step) ** 2) < np.sum(residuals**2):
                break
            damping, increase = damping * increase, 2 * increase
        vector, damping = vector - step, damping / 3
    return unflatten(vector)
