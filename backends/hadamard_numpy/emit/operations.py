"""Emits the compiler's elementwise operations on vectors."""

from hadamard_numpy.emit.elementary import ElementaryFunctions
from hadamard_numpy.emit.ir_builder import Value
from hadamard_numpy.emit.vectors import VectorBuilder

_FLOAT_OPCODES = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_INTEGER_OPCODES = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
}
_FLOAT_PREDICATES = {"equal": "oeq", "not_equal": "une", "less": "olt", "less_equal": "ole"}
_INTEGER_PREDICATES = {"equal": "eq", "not_equal": "ne", "less": "ult", "less_equal": "ule"}
_INTRINSICS = {"abs": "fabs", "floor": "floor", "multiply_add": "fmuladd"}
_SHIFT_OPCODES = {"bitwise_left_shift": "shl", "bitwise_right_shift": "lshr"}


def emit_operation(vectors: VectorBuilder, operation: str, *operands: Value) -> Value:
    builder, first_operand = vectors.builder, operands[0]
    is_float = first_operand.type == vectors.float_type  # otherwise uint32 or a mask
    opcodes = _FLOAT_OPCODES if is_float else _INTEGER_OPCODES
    if operation in opcodes:
        return builder.emit_binary(opcodes[operation], *operands)
    predicates = _FLOAT_PREDICATES if is_float else _INTEGER_PREDICATES
    if operation in predicates:
        return vectors.compare(predicates[operation], *operands)
    if operation in _INTRINSICS:
        return vectors.call_intrinsic(_INTRINSICS[operation], *operands)
    if operation in _SHIFT_OPCODES:
        # A shift by 32 or more is undefined in LLVM, but gives 0 in the Array API.
        is_in_range = vectors.compare("ult", operands[1], vectors.splat_integer(32, "i32"))
        shifted = builder.emit_binary(_SHIFT_OPCODES[operation], *operands)
        return builder.select(is_in_range, shifted, vectors.splat_integer(0, "i32"))
    match operation:
        case "where":
            return builder.select(*operands)
        case "multiply_subtract":  # operands[2] − operands[0] · operands[1]
            return vectors.multiply_add(vectors.negate(first_operand), *operands[1:])
        case "negative":
            return vectors.negate(first_operand)
        case "bitwise_invert":
            element_type = "i1" if first_operand.type == vectors.mask_type else "i32"
            all_ones = vectors.splat_integer(-1, element_type)
            return builder.emit_binary("xor", first_operand, all_ones)
        case "maximum" | "minimum" if is_float:
            return _emit_min_max(vectors, "ogt" if operation == "maximum" else "olt", *operands)
        case "maximum" | "minimum":
            return vectors.call_intrinsic("umax" if operation == "maximum" else "umin", *operands)
    return getattr(ElementaryFunctions(vectors), operation)(first_operand)


def _emit_min_max(vectors: VectorBuilder, predicate: str, left: Value, right: Value) -> Value:
    """Emit a minimum or maximum that propagates NaN.

    The first select is one machine instruction, and propagates a NaN in `right`. The second handles
    `left`, and LLVM removes it if `left` is a constant.
    """
    if right.text.startswith("splat"):
        left, right = right, left
    result = vectors.builder.select(vectors.compare(predicate, left, right), left, right)
    return vectors.builder.select(vectors.compare("uno", left, left), left, result)
