"""Trains a classifier on scikit-learn's handwritten digits, which are 8 by 8 pixels."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hadamard as hd

ASCII_SHADES = np.array(list(" .:+#"))
DISPLAY_COUNT = 8


def print_images(images: np.ndarray, captions: list[str]) -> None:
    """Print `images` side by side, each above its caption."""
    shade_indices = np.rint(images * (len(ASCII_SHADES) - 1)).astype(int)
    ascii_images = ASCII_SHADES[shade_indices].reshape(-1, 8, 8)
    for row in range(8):
        print("  ".join("".join(image[row]) for image in ascii_images))
    print("  ".join(caption.center(8) for caption in captions))


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels / 16, labels, test_size=0.2, random_state=0)

    net = hd.Network([64, 128, 64, 10], loss="cross_entropy", seed=0)
    print(net)

    def print_progress(net: hd.Network, history: hd.History) -> None:
        epoch = len(history.loss)
        if epoch <= 5 or epoch % 10 == 0:
            accuracy = np.mean(net.classify(x_test) == y_test)
            print(f"{epoch:5} {history.loss[-1]:8.4f} {accuracy:14.1%} {'=' * int(40 * accuracy)}")

    print(f"\nTraining on {len(x):,} images.\n\nepoch     loss  test accuracy")
    net.fit(x, y, epochs=60, batch_size=64, callback=print_progress, progress=False)

    predictions = net.classify(x_test)
    correct_count = np.sum(predictions == y_test)
    print(f"\nThe network correctly classifies {correct_count} of {len(y_test)} test images.")
    print("\nThe first test images:\n")
    print_images(x_test[:DISPLAY_COUNT], [str(digit) for digit in predictions[:DISPLAY_COUNT]])
    error_indices = np.flatnonzero(predictions != y_test)[:DISPLAY_COUNT]
    if len(error_indices):
        print("\nMisclassified images:\n")
        captions = [f"{predictions[index]}, not {y_test[index]}" for index in error_indices]
        print_images(x_test[error_indices], captions)


if __name__ == "__main__":
    main()
