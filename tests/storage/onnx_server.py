"""Serves exported files as a deployment would: with ONNX Runtime and NumPy, and nothing else.

    python onnx_server.py DIRECTORY

For each NAME.onnx it reads the rows in NAME.input.npy, and writes NAME.output.npy.
"""

import sys
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    import onnxruntime  # only the serving environment has it, and pytest may import this file

    for path in sorted(Path(sys.argv[1]).glob("*.onnx")):
        print(path.name, flush=True)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        rows = np.load(path.with_suffix(".input.npy"))
        # Two calls, because the number of rows is not fixed.
        parts = [session.run(["output"], {"input": part})[0] for part in (rows[:1], rows[1:])]
        np.save(path.with_suffix(".output.npy"), np.concatenate(parts))
