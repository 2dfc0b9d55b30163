"""User-defined functions that the pickles in `fixtures` import. Do not rename or move them."""


def cube_forward(xp, z):
    return z * z * z


def cube_derivative(xp, z, a):
    return 3 * z * z


def squared_error_value(xp, a, y):
    return xp.sum((a - y) ** 2, axis=1)


def squared_error_gradient(xp, a, y):
    return 2 * (a - y)


def initialize_small(rng, shape):
    return rng.normal(0, 0.3, shape)


def decay_lr(step):
    return 0.1 / (1 + step)
