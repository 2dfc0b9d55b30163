"""The library's formulas, as pure functions of Array API arrays.

A batch has one sample per row, so the textbook's `W a` is `a @ W.mT` here.
"""
