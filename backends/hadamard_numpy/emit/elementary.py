"""Vectorized exp, expm1, log, log1p, tanh, sin, cos and sqrt, each accurate to 4 ULP.

Each transcendental function does a range reduction and then evaluates a Taylor polynomial. The
results for NaN and infinity match the C library. Subnormal numbers may be flushed to zero.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from hadamard_numpy.emit.ir_builder import Value
from hadamard_numpy.emit.vectors import VectorBuilder, get_element_type

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068001")
_MAX_VECTOR_BYTES = 64


class ElementaryFunctions:
    def __init__(self, vectors: VectorBuilder) -> None:
        self.vectors = vectors
        self.builder = builder = vectors.builder
        self.splat = vectors.splat_constant
        self.multiply_add = vectors.multiply_add
        self.fadd = partial(builder.emit_binary, "fadd")
        self.fsub = partial(builder.emit_binary, "fsub")
        self.fmul = partial(builder.emit_binary, "fmul")
        self.fdiv = partial(builder.emit_binary, "fdiv")

        self.finfo = np.finfo(vectors.dtype)
        self.is_double = vectors.dtype == "float64"
        self.uses_avx512 = vectors.target.has_avx512 and vectors.target.vector_bytes == 64
        self.exponent_bias = self.finfo.maxexp - 1
        # Adding this to a float puts its nearest integer in the low bits of the mantissa.
        self.rounding_bias = self.splat(1.5 * 2.0**self.finfo.nmant)
        # Cody-Waite split of ln 2: the product of the high part and any exponent is exact.
        scale = 2 ** (self.finfo.nmant - 12)
        self.ln2_high = round(_LN2 * scale) / scale
        self.ln2_low = float(_LN2 - Fraction(self.ln2_high))

    def exp(self, x: Value) -> Value:
        builder = self.builder
        bound = (self.exponent_bias + self.finfo.nmant + 3) * math.log(2)
        n_bits, expm1_r = self._reduce_exp(self._clamp_max(self._clamp_min(x, -bound), bound))
        if self.uses_avx512:
            float_n = self.fsub(self._bitcast_to_float(n_bits), self.rounding_bias)
            exp_r = self.fadd(expm1_r, self.splat(1))
            current_rounding_mode = Value("i32", "4")
            return self._call_avx512("mask.scalef", [exp_r, float_n], current_rounding_mode)
        # Apply 2ⁿ as two factors, because 2ⁿ may be out of range when the result is not.
        n = builder.emit_binary("sub", n_bits, self._bitcast_to_integer(self.rounding_bias))
        half_n = builder.emit_binary("ashr", n, self.vectors.splat_integer(1))
        first_factor = self._exp2_integer(half_n)
        scaled = self.multiply_add(expm1_r, first_factor, first_factor)
        second_factor = self._exp2_integer(builder.emit_binary("sub", n, half_n))
        return self.fmul(scaled, second_factor)

    def expm1(self, x: Value) -> Value:
        x = self._clamp_max(self._clamp_min(x, -50.0), (self.exponent_bias + 1.25) * math.log(2))
        n_bits, expm1_r = self._reduce_exp(x)
        half_scale = self._exp2_integer(n_bits, -1)  # 2ⁿ itself may be out of range
        half_result = self.multiply_add(expm1_r, half_scale, self.fsub(half_scale, self.splat(0.5)))
        is_tiny = self.vectors.compare("olt", self._abs(x), self.splat(float(self.finfo.eps) / 4))
        return self.builder.select(is_tiny, x, self.fadd(half_result, half_result))

    def tanh(self, x: Value) -> Value:
        magnitude = self._clamp_max(self._abs(x), 20.0)
        n_bits, expm1_r = self._reduce_exp(self.fadd(magnitude, magnitude))
        scale = self._exp2_integer(n_bits)
        expm1_2x = self.multiply_add(expm1_r, scale, self.fsub(scale, self.splat(1)))
        result = self.fdiv(expm1_2x, self.fadd(expm1_2x, self.splat(2)))
        return self.vectors.call_intrinsic("copysign", result, x)

    def log(self, x: Value) -> Value:
        builder, vectors, splat = self.builder, self.vectors, self.splat
        to_bits = self._bitcast_to_integer
        mantissa_width = vectors.splat_integer(self.finfo.nmant)
        # x = 2ⁿ (1 + f), with 1 + f between √½ and √2.
        offset_bits = builder.emit_binary("sub", to_bits(x), to_bits(splat(math.sqrt(0.5))))
        exponent = builder.emit_binary("ashr", offset_bits, mantissa_width)
        x_bits = to_bits(x)
        exponent_bits = builder.emit_binary("shl", exponent, mantissa_width)
        mantissa = self._bitcast_to_float(builder.emit_binary("sub", x_bits, exponent_bits))
        f = self.fsub(mantissa, splat(1))
        # ln(1 + f) = 2 artanh s = f − s (f − Σ 2 s²ᵏ / (2k + 1)), where s = f / (2 + f).
        s = self.fdiv(f, self.fadd(f, splat(2)))
        s_squared = self.fmul(s, s)
        coefficients = [2 / (2 * k + 1) for k in range(1, 11 if self.is_double else 5)]
        polynomial = self._evaluate_polynomial(s_squared, coefficients)
        series = self.multiply_add(polynomial, s_squared, vectors.negate(f))
        n_bits = builder.emit_binary("add", exponent, to_bits(self.rounding_bias))
        n = self.fsub(self._bitcast_to_float(n_bits), self.rounding_bias)
        result = self.multiply_add(n, splat(self.ln2_low), self.multiply_add(s, series, f))
        result = self.multiply_add(n, splat(self.ln2_high), result)

        result = builder.select(vectors.compare("olt", x, splat(math.inf)), result, x)
        is_negative = vectors.compare("olt", x, splat(0))
        special_value = builder.select(is_negative, splat(math.nan), splat(-math.inf))
        is_special = vectors.compare("olt", x, splat(float(self.finfo.tiny)))
        return builder.select(is_special, special_value, result)

    def log1p(self, x: Value) -> Value:
        one = self.splat(1)
        rounded_sum = self.fadd(x, one)
        rounding_error = self.fsub(x, self.fsub(rounded_sum, one))
        correction = self.fdiv(rounding_error, rounded_sum)
        is_not_nan = self.vectors.compare("ord", correction, correction)
        correction = self.builder.select(is_not_nan, correction, self.splat(0))
        return self.fadd(self.log(rounded_sum), correction)

    def sqrt(self, x: Value) -> Value:
        """With AVX-512, refine an estimate of 1/√x. The result is exact if x is a square.

        Square roots and divisions share one slow unit, which otherwise limits the speed of Adam.
        """
        vectors, half = self.vectors, self.splat(0.5)
        if not self.uses_avx512:
            return vectors.call_intrinsic("sqrt", x)

        def compute_root_and_error(reciprocal: Value) -> tuple[Value, Value]:
            root = self.fmul(x, reciprocal)
            return root, self.multiply_add(vectors.negate(root), self.fmul(reciprocal, half), half)

        reciprocal = self._call_avx512("rsqrt14", [x])
        root, error = compute_root_and_error(reciprocal)
        if self.is_double:  # one more Newton iteration
            reciprocal = self.multiply_add(reciprocal, error, reciprocal)
            root, error = compute_root_and_error(reciprocal)
        rounding_error = self.multiply_add(x, reciprocal, vectors.negate(root))
        correction = self.multiply_add(rounding_error, half, self.fmul(root, error))
        zero_or_infinity = Value("i32", "14")  # the classes +0, −0 and +∞
        intrinsic = self._format_avx512_intrinsic("fpclass")
        is_fixed_point = self.builder.call(vectors.mask_type, intrinsic, x, zero_or_infinity)
        return self.builder.select(is_fixed_point, x, self.fadd(root, correction))

    def sin(self, x: Value) -> Value:
        return self._emit_sincos("sin", x, 0.0)

    def cos(self, x: Value) -> Value:
        return self._emit_sincos("cos", x, 0.5)

    def _emit_sincos(self, name: str, x: Value, phase: float) -> Value:
        """sin(x + phase · π) = (−1)ⁿ sin r, where r = x − (n − phase) π."""
        builder, vectors, splat = self.builder, self.vectors, self.splat
        quotient = self.multiply_add(x, splat(1 / math.pi), splat(phase))
        biased_n = self.fadd(quotient, self.rounding_bias)
        pi_multiple = self.fsub(self.fsub(biased_n, self.rounding_bias), splat(phase))
        r, pi_remainder = x, _PI
        for _ in range(3):  # Cody-Waite reduction, with π as the sum of three floats
            pi_term = float(np.dtype(vectors.dtype).type(float(pi_remainder)))
            r = vectors.call_intrinsic("fma", pi_multiple, splat(-pi_term), r)
            pi_remainder -= Fraction(pi_term)
        r_squared = self.fmul(r, r)
        orders = range(1, 11 if self.is_double else 7)
        coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in orders]
        series = self._evaluate_polynomial(r_squared, coefficients)
        sin_r = self.multiply_add(self.fmul(series, r_squared), r, r)
        sign_shift = vectors.splat_integer(8 * vectors.item_size - 1)
        sign_bit = builder.emit_binary("shl", self._bitcast_to_integer(biased_n), sign_shift)
        result_bits = builder.emit_binary("xor", self._bitcast_to_integer(sin_r), sign_bit)
        return self._emit_libm_fallback(name, x, self._bitcast_to_float(result_bits))

    def _emit_libm_fallback(self, name: str, x: Value, fast_result: Value) -> Value:
        """Call the C library in the lanes where |x| is too large for a three-term reduction."""
        builder, vectors = self.builder, self.vectors
        result_buffer = builder.allocate_stack(_MAX_VECTOR_BYTES)
        builder.store(fast_result, result_buffer)
        threshold = self.splat(1e9 if self.is_double else 3e4)
        is_large = vectors.compare("ogt", self._abs(x), threshold)
        with builder.emit_if(vectors.reduce_any(is_large)):
            large_values = builder.select(is_large, x, self.splat(0))
            lane_buffer = builder.allocate_stack(_MAX_VECTOR_BYTES)
            builder.store(large_values, lane_buffer)
            element_type = get_element_type(vectors.dtype)
            intrinsic = f"llvm.{name}.f{8 * vectors.item_size}"
            with builder.emit_for(0, vectors.target.vector_bytes, vectors.item_size) as lane_loop:
                pointer = builder.offset_pointer(lane_buffer, lane_loop.index)
                argument = builder.load(element_type, pointer)
                builder.store(builder.call(element_type, intrinsic, argument), pointer)
            libm_result = builder.load(vectors.float_type, lane_buffer)
            builder.store(builder.select(is_large, libm_result, fast_result), result_buffer)
        return builder.load(vectors.float_type, result_buffer)

    def _reduce_exp(self, x: Value) -> tuple[Value, Value]:
        """Return n, in the low bits of an integer, and expm1 r, where exp x = 2ⁿ exp r."""
        biased_n = self.multiply_add(x, self.splat(1 / math.log(2)), self.rounding_bias)
        n = self.fsub(biased_n, self.rounding_bias)
        r = self.multiply_add(n, self.splat(-self.ln2_high), x)
        r = self.multiply_add(n, self.splat(-self.ln2_low), r)
        coefficients = [1 / math.factorial(k) for k in range(2, 14 if self.is_double else 8)]
        r_squared = self.fmul(r, r)
        n_bits = self._bitcast_to_integer(biased_n)
        return n_bits, self.multiply_add(self._evaluate_polynomial(r, coefficients), r_squared, r)

    def _exp2_integer(self, exponent: Value, offset: int = 0) -> Value:
        """Return the float `2 ** (exponent + offset)`."""
        builder, splat_integer = self.builder, self.vectors.splat_integer
        biased = builder.emit_binary("add", exponent, splat_integer(self.exponent_bias + offset))
        bits = builder.emit_binary("shl", biased, splat_integer(self.finfo.nmant))
        return self._bitcast_to_float(bits)

    def _evaluate_polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """Horner's method. `coefficients` start with the constant term."""
        result = self.splat(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.multiply_add(result, x, self.splat(coefficient))
        return result

    def _call_avx512(self, name: str, operands: Sequence[Value], *options: Value) -> Value:
        """Call a masked intrinsic with every lane enabled."""
        all_lanes = Value(f"i{self.vectors.lane_count}", "-1")
        arguments = (*operands, operands[0], all_lanes, *options)
        return self.builder.call(operands[0].type, self._format_avx512_intrinsic(name), *arguments)

    def _format_avx512_intrinsic(self, name: str) -> str:
        return f"llvm.x86.avx512.{name}.{'pd' if self.is_double else 'ps'}.512"

    def _clamp_min(self, x: Value, bound: float) -> Value:
        limit = self.splat(bound)
        return self.builder.select(self.vectors.compare("ogt", limit, x), limit, x)

    def _clamp_max(self, x: Value, bound: float) -> Value:
        limit = self.splat(bound)
        return self.builder.select(self.vectors.compare("olt", limit, x), limit, x)

    def _abs(self, x: Value) -> Value:
        return self.vectors.call_intrinsic("fabs", x)

    def _bitcast_to_integer(self, x: Value) -> Value:
        return self.builder.cast("bitcast", x, self.vectors.integer_type)

    def _bitcast_to_float(self, bits: Value) -> Value:
        return self.builder.cast("bitcast", bits, self.vectors.float_type)
