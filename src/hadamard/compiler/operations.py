"""The scalar operations that every code generator must provide, under their Array API names."""

# Floating-point operands and results.
FLOATING = frozenset({
    "abs", "cos", "divide", "exp", "expm1", "floor", "log", "log1p", "negative", "sin", "sqrt",
    "tanh",
})  # fmt: skip
# Floating-point or uint32 operands (uint32 wraps around). `maximum` and `minimum` propagate NaN.
ARITHMETIC = frozenset({"add", "maximum", "minimum", "multiply", "subtract"})
# uint32 or boolean operands.
BITWISE = frozenset({"bitwise_and", "bitwise_invert", "bitwise_or", "bitwise_xor"})
# uint32 operands.
SHIFTS = frozenset({"bitwise_left_shift", "bitwise_right_shift"})
# Two operands of the same dtype, and a boolean result.
COMPARISONS = frozenset({"equal", "less", "less_equal", "not_equal"})
# `astype` converts its operand to the node's dtype. If the dtypes are equal, it is a copy.
SPECIAL = frozenset({"astype", "where"})

OPERATIONS = FLOATING | ARITHMETIC | BITWISE | SHIFTS | COMPARISONS | SPECIAL

# The floating-point operations of a `Reduction`, and their identity elements.
REDUCTION_IDENTITIES = {"add": 0.0, "maximum": float("-inf"), "minimum": float("inf")}
