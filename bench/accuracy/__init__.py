"""Time to accuracy of SOAP, Levenberg–Marquardt and L-BFGS: python -m bench.accuracy

Each implementation runs in its own process, one at a time, and from the same initial weights.
Times exclude compilation and the evaluation of errors. One NumPy function evaluates all errors.
"""
