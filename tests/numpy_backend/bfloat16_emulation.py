"""Replaces the bfloat16 instructions in LLVM IR with portable IR that follows their manuals.

It reproduces their operand layouts and the rounding to bfloat16, but not the order of additions.
"""

import re

TILE_BYTES = 1024


def define_rounding(count):
    """Round to nearest even. A NaN stays a NaN."""
    floats, integers = f"<{count} x float>", f"<{count} x i32>"
    return f"""
define internal <{count} x i16> @round{count}({floats} %x) {{
  %bits = bitcast {floats} %x to {integers}
  %high = lshr {integers} %bits, splat (i32 16)
  %odd = and {integers} %high, splat (i32 1)
  %bias = add {integers} %odd, splat (i32 32767)
  %sum = add {integers} %bits, %bias
  %rounded = lshr {integers} %sum, splat (i32 16)
  %quiet = or {integers} %high, splat (i32 64)
  %nan = fcmp uno {floats} %x, %x
  %wide = select <{count} x i1> %nan, {integers} %quiet, {integers} %rounded
  %result = trunc {integers} %wide to <{count} x i16>
  ret <{count} x i16> %result
}}"""


def define_dot_product(count):
    """Add the dot product of two pairs of bfloat16 values to each lane of `%sum`."""
    floats, integers = f"<{count} x float>", f"<{count} x i32>"
    unpack = "".join(
        f"""
  %{name}_low = shl {integers} %{name}, splat (i32 16)
  %{name}_high = and {integers} %{name}, splat (i32 -65536)
  %{name}0 = bitcast {integers} %{name}_low to {floats}
  %{name}1 = bitcast {integers} %{name}_high to {floats}"""
        for name in "ab"
    )
    return f"""
define internal {floats} @dot{count}({floats} %sum, {integers} %a, {integers} %b) {{{unpack}
  %product0 = fmul {floats} %a0, %b0
  %product1 = fmul {floats} %a1, %b1
  %partial = fadd {floats} %sum, %product1
  %result = fadd {floats} %partial, %product0
  ret {floats} %result
}}"""


def format_lanes(lanes):
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def define_tile_copy(name, source, destination):
    return f"""
define internal void @emulated.{name}(ptr %tiles, i8 %tile, ptr %base, i64 %stride) {{
entry:
  %register = call ptr @locate_tile(ptr %tiles, i8 %tile)
  br label %loop
loop:
  %row = phi i64 [0, %entry], [%next, %loop]
  %offset = mul i64 %row, %stride
  %memory = getelementptr i8, ptr %base, i64 %offset
  %tile_row = getelementptr <16 x i32>, ptr %register, i64 %row
  %value = load <16 x i32>, ptr %{source}, align 1
  store <16 x i32> %value, ptr %{destination}, align 1
  %next = add i64 %row, 1
  %continue = icmp ult i64 %next, 16
  br i1 %continue, label %loop, label %exit
exit:
  ret void
}}"""


# Palette 1 in byte 0, 64 bytes per row from byte 16, and 16 rows from byte 48, for eight registers.
TILE_CONFIGURATION = int.from_bytes(
    bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]), "little"
)
DEFINITIONS = f"""
{define_rounding(8)}
{define_rounding(32)}
{define_dot_product(4)}
{define_dot_product(16)}
{define_tile_copy("tileloadd64", source="memory", destination="tile_row")}
{define_tile_copy("tilestored64", source="tile_row", destination="memory")}

define internal <32 x i16> @emulated.cvtne2ps2bf16.512(<16 x float> %high, <16 x float> %low) {{
  %both = shufflevector <16 x float> %low, <16 x float> %high, {format_lanes(range(32))}
  %result = call <32 x i16> @round32(<32 x float> %both)
  ret <32 x i16> %result
}}

define internal <16 x float> @emulated.dpbf16ps.512(
    <16 x float> %c, <32 x i16> %a, <32 x i16> %b) {{
  %a_pairs = bitcast <32 x i16> %a to <16 x i32>
  %b_pairs = bitcast <32 x i16> %b to <16 x i32>
  %result = call <16 x float> @dot16(<16 x float> %c, <16 x i32> %a_pairs, <16 x i32> %b_pairs)
  ret <16 x float> %result
}}

; Lane 2i + j is the dot product of elements 4i to 4i + 3 of a, and 4j to 4j + 3 of b.
define internal <4 x float> @emulated.bfmmla(<4 x float> %c, <8 x i16> %a, <8 x i16> %b) {{
  %a_pairs = bitcast <8 x i16> %a to <4 x i32>
  %b_pairs = bitcast <8 x i16> %b to <4 x i32>
  %a0 = shufflevector <4 x i32> %a_pairs, <4 x i32> poison, {format_lanes((0, 0, 2, 2))}
  %a1 = shufflevector <4 x i32> %a_pairs, <4 x i32> poison, {format_lanes((1, 1, 3, 3))}
  %b0 = shufflevector <4 x i32> %b_pairs, <4 x i32> poison, {format_lanes((0, 2, 0, 2))}
  %b1 = shufflevector <4 x i32> %b_pairs, <4 x i32> poison, {format_lanes((1, 3, 1, 3))}
  %partial = call <4 x float> @dot4(<4 x float> %c, <4 x i32> %a0, <4 x i32> %b0)
  %result = call <4 x float> @dot4(<4 x float> %partial, <4 x i32> %a1, <4 x i32> %b1)
  ret <4 x float> %result
}}

; `%tiles` is the configuration, and then the registers. As in hardware, a register traps unless
; it is configured.
define internal ptr @locate_tile(ptr %tiles, i8 %tile) {{
  %configuration = load i512, ptr %tiles, align 1
  %is_configured = icmp eq i512 %configuration, {TILE_CONFIGURATION}
  br i1 %is_configured, label %valid, label %invalid
invalid:
  call void @llvm.trap()
  unreachable
valid:
  %index = add i8 %tile, 1
  %register = getelementptr [{TILE_BYTES} x i8], ptr %tiles, i8 %index
  ret ptr %register
}}

define internal void @emulated.ldtilecfg(ptr %tiles, ptr %source) {{
  %configuration = load i512, ptr %source, align 1
  store i512 %configuration, ptr %tiles, align 1
  ret void
}}

define internal void @emulated.tilerelease(ptr %tiles) {{
  store i512 0, ptr %tiles, align 1
  ret void
}}

define internal void @emulated.tilezero(ptr %tiles, i8 %tile) {{
  %register = call ptr @locate_tile(ptr %tiles, i8 %tile)
  store <256 x i32> zeroinitializer, ptr %register, align 1
  ret void
}}

; c[row, column] += the dot product of the pairs a[row, pair] and b[pair, column].
define internal void @emulated.tdpbf16ps(ptr %tiles, i8 %c_tile, i8 %a_tile, i8 %b_tile) {{
entry:
  %a = call ptr @locate_tile(ptr %tiles, i8 %a_tile)
  %b = call ptr @locate_tile(ptr %tiles, i8 %b_tile)
  %c = call ptr @locate_tile(ptr %tiles, i8 %c_tile)
  br label %loop
loop:
  %index = phi i64 [0, %entry], [%next, %loop]
  %row = and i64 %index, 15
  %pair = lshr i64 %index, 4
  %a_address = getelementptr [16 x i32], ptr %a, i64 %row, i64 %pair
  %b_address = getelementptr <16 x i32>, ptr %b, i64 %pair
  %c_address = getelementptr <16 x float>, ptr %c, i64 %row
  %a_pair = load <1 x i32>, ptr %a_address, align 1
  %a_pairs = shufflevector <1 x i32> %a_pair, <1 x i32> poison, <16 x i32> zeroinitializer
  %b_pairs = load <16 x i32>, ptr %b_address, align 1
  %sum = load <16 x float>, ptr %c_address, align 1
  %result = call <16 x float> @dot16(<16 x float> %sum, <16 x i32> %a_pairs, <16 x i32> %b_pairs)
  store <16 x float> %result, ptr %c_address, align 1
  %next = add i64 %index, 1
  %continue = icmp ult i64 %next, 256
  br i1 %continue, label %loop, label %exit
exit:
  ret void
}}
"""


def emulate_bfloat16(module_text):
    # Each function has its own tile registers, because none is live across a call.
    allocation = f"%tiles = alloca [{9 * TILE_BYTES} x i8], align 64"
    substitutions = [
        (r"@llvm\.(?:x86\.avx512bf16|aarch64\.neon)\.", "@emulated."),
        (r"@llvm\.x86\.(\w*tile\w+|tdpbf16ps)\(", r"@emulated.\1(ptr %tiles, "),
        (r"%tiles, \)", "%tiles)"),
        (r"declare .* @emulated\..*", ""),
        (r"entry:", f"entry:\n  {allocation}\n  store i512 0, ptr %tiles, align 1"),
        (r"fptrunc (<8 x float> %\w+) to <8 x bfloat>", r"call <8 x i16> @round8(\1)"),
        (r"x bfloat>", "x i16>"),
    ]
    for pattern, replacement in substitutions:
        module_text = re.sub(pattern, replacement, module_text)
    return module_text + DEFINITIONS
