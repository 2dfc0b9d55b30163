"""Diagnoses vanishing gradients in 12 sigmoid layers on Fashion-MNIST, and compares the fixes.

python examples/deep_sigmoid.py DATA_DIRECTORY [--figure deep_sigmoid.png]
"""

import argparse

import numpy as np
from idx import Dataset, load_fashion_mnist
from matplotlib import pyplot

import hadamard as hd

CONFIGURATIONS = {
    "no remedy": {},
    'activation="elu"': {"activation": "elu"},
    "batch_norm=True": {"batch_norm": True},
    "residual=True": {"residual": True},
}


def create_sigmoid_network(depth, **overrides):
    arguments = {"activation": "sigmoid", "loss": "cross_entropy", "seed": 0} | overrides
    return hd.Network([784, *[64] * depth, 10], **arguments)


def train_and_evaluate(net, data, epochs):
    """Train `net`, and return its test accuracy before the first epoch and after each epoch."""
    accuracies = []

    def record_accuracy(*_):
        accuracies.append(float(np.mean(net.classify(data.x_test) == data.y_test)))

    record_accuracy()
    net.fit(
        data.x_train, data.y_train, epochs=epochs, optimizer=hd.SGD(0.03), callback=record_accuracy
    )
    return accuracies


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", help="contains Fashion-MNIST's four IDX files")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--figure", default="deep_sigmoid.png", help="output path of the figure")
    options = parser.parse_args()
    x, y, x_test, y_test = load_fashion_mnist(options.data_directory)
    x, x_test = x / np.float32(255), x_test / np.float32(255)
    data = Dataset(x, y, x_test, y_test)
    figure, (speed_axes, deep_axes, shallow_axes) = pyplot.subplots(
        1, 3, figsize=(12, 3.6), layout="constrained"
    )

    print(create_sigmoid_network(12).diagnose(x, y), end="\n\n")
    for label, overrides in CONFIGURATIONS.items():
        net = create_sigmoid_network(12, **overrides)
        layers = net.diagnose(x, y).layers
        speed_axes.semilogy(range(1, 14), [layer.learning_speed for layer in layers], ".-")
        accuracies = train_and_evaluate(net, data, options.epochs)
        deep_axes.plot(accuracies, ".-", label=label)
        print(f"twelve layers, {label}: test accuracy {accuracies[-1]:.3f}")

    for label, color in (("no remedy", "C0"), ("pretrain", "C4")):
        net = create_sigmoid_network(5)
        if label == "pretrain":
            net.pretrain(x, epochs=3)
        accuracies = train_and_evaluate(net, data, options.epochs)
        shallow_axes.plot(accuracies, ".-", color=color, label=label)
        print(f"five layers, {label}: test accuracy {accuracies[-1]:.3f}")

    speed_axes.set(title="Twelve layers, untrained", xlabel="dense layer", ylabel="learning speed")
    for axes, title in ((deep_axes, "Twelve layers"), (shallow_axes, "Five layers")):
        axes.set(title=title, xlabel="epoch", ylabel="test accuracy", ylim=(0, 1))
        axes.legend(loc="center right")
    figure.savefig(options.figure, dpi=90)


if __name__ == "__main__":
    main()
