"""Builds one LLVM function as text, which is several times faster than `llvmlite.ir`.

As in LLVM's IRBuilder, a method that emits one instruction is named after that instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from hadamard_numpy.abi import FIELD_BYTES


class Value(NamedTuple):
    """An SSA value or a constant."""

    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


TRUE = Value("i1", "true")

# A 64-bit integer: a compile-time constant or a run-time value.
type Index = int | Value


@dataclass
class LoopState:
    """The induction variable and the loop-carried values, which the loop body reassigns."""

    index: Value
    carried: list[Value]


def to_value(index: Index) -> Value:
    return Value("i64", str(index)) if isinstance(index, int) else index


class FunctionBuilder:
    def __init__(self, name: str, parameter_types: Sequence[str]) -> None:
        self.name = name
        self.parameters = [
            Value(parameter_type, f"%argument{index}")
            for index, parameter_type in enumerate(parameter_types)
        ]
        self.declarations: set[str] = set()
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._current_block = "entry"
        self._name_count = 0

    def __str__(self) -> str:
        header = f"define void @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([header, "entry:", *self._allocas, *self._lines, "  ret void", "}"])

    def emit_value(self, result_type: str, instruction: str) -> Value:
        """Append `instruction`, and return its result."""
        value = Value(result_type, f"%{self._create_name('v')}")
        self._lines.append(f"  {value.text} = {instruction}")
        return value

    def emit_statement(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def emit_binary(self, opcode: str, left: Value, right: Value) -> Value:
        return self.emit_value(left.type, f"{opcode} {left}, {right.text}")

    def emit_index_op(self, opcode: str, left: Index, right: Index) -> Value:
        """Like `emit_binary`, but either operand may be a Python integer."""
        return self.emit_binary(opcode, to_value(left), to_value(right))

    def cast(self, opcode: str, value: Value, result_type: str) -> Value:
        return self.emit_value(result_type, f"{opcode} {value} to {result_type}")

    def select(self, condition: Value, if_true: Index, if_false: Index) -> Value:
        if_true, if_false = to_value(if_true), to_value(if_false)
        return self.emit_value(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def call(self, result_type: str, callee: str | Value, *arguments: Index) -> Value:
        """Call a function pointer, or declare and call the function named `callee`."""
        values = [to_value(argument) for argument in arguments]
        if isinstance(callee, str):
            function = f"@{callee}"
            types = ", ".join(value.type for value in values)
            self.declarations.add(f"declare {result_type} {function}({types})")
        else:
            function = callee.text
        instruction = f"call {result_type} {function}({', '.join(map(str, values))})"
        if result_type != "void":
            return self.emit_value(result_type, instruction)
        self.emit_statement(instruction)
        return Value(result_type, "")

    def add(self, *terms: Index) -> Index:
        """Add indices, with constant folding."""
        total: Index = sum(term for term in terms if isinstance(term, int))
        for term in terms:
            if isinstance(term, Value):
                total = term if total == 0 else self.emit_index_op("add nsw", term, total)
        return total

    def subtract(self, left: Index, right: Index) -> Value:
        return self.emit_index_op("sub", left, right)

    def multiply(self, left: Index, right: Index) -> Index:
        """Multiply indices, with constant folding."""
        if isinstance(left, int) and isinstance(right, int):
            return left * right
        if 0 in (left, right):
            return 0
        return left if right == 1 else self.emit_index_op("mul nsw", left, right)

    def floor_div(self, left: Index, right: Index) -> Value:
        return self.emit_index_op("udiv", left, right)

    def ceil_div(self, left: Index, right: Index) -> Value:
        return self.floor_div(self.add(left, right, -1), right)

    def round_up(self, length: Index, alignment: int) -> Index:
        return self.multiply(self.ceil_div(length, alignment), alignment)

    def minimum(self, left: Index, right: Index) -> Value:
        return self.call("i64", "llvm.smin.i64", left, right)

    def compare(self, predicate: str, left: Index, right: Index) -> Value:
        return self.emit_value("i1", f"icmp {predicate} {to_value(left)}, {to_value(right).text}")

    def offset_pointer(self, pointer: Value, byte_offset: Index) -> Value:
        if byte_offset == 0:
            return pointer
        return self.emit_value("ptr", f"getelementptr i8, {pointer}, {to_value(byte_offset)}")

    def load(self, result_type: str, pointer: Value) -> Value:
        return self.emit_value(result_type, f"load {result_type}, {pointer}, align 1")

    def store(self, value: Index, pointer: Value) -> None:
        self.emit_statement(f"store {to_value(value)}, {pointer}, align 1")

    def compute_field_address(self, struct: Value, field: Index) -> Value:
        """Return the address of a field of a struct, or of an element of a 64-bit array."""
        return self.offset_pointer(struct, self.multiply(field, FIELD_BYTES))

    def load_field(self, struct: Value, field: Index, result_type: str = "i64") -> Value:
        return self.load(result_type, self.compute_field_address(struct, field))

    def store_field(self, struct: Value, field: Index, value: Index) -> None:
        self.store(value, self.compute_field_address(struct, field))

    def prefetch(self, pointer: Value, cache_level: int = 1, is_write: bool = False) -> None:
        locality, is_data = 4 - cache_level, 1
        options = (Value("i32", str(option)) for option in (int(is_write), locality, is_data))
        self.call("void", "llvm.prefetch.p0", pointer, *options)

    def allocate_stack(self, byte_count: int) -> Value:
        pointer = Value("ptr", f"%{self._create_name('stack')}")
        self._allocas.append(f"  {pointer.text} = alloca [{byte_count} x i8], align 64")
        return pointer

    def create_variable(self, initial_value: Index) -> Value:
        """Return the address of a mutable scalar on the stack."""
        pointer = self.allocate_stack(FIELD_BYTES)
        self.store(initial_value, pointer)
        return pointer

    def emit_interleaved(self, emitters: Iterable[Callable[[], Value]]) -> list[Value]:
        """Call independent `emitters`, interleave their instructions, and return their results.

        A CPU's out-of-order window is too small to overlap consecutive long dependency chains.
        Instruction sequences that branch, or that differ in length, are not interleaved.
        """
        lines = self._lines
        first_line, first_block = len(lines), self._current_block
        sequences, results = [], []
        for emit in emitters:
            sequence_start = len(lines)
            results.append(emit())
            sequences.append(lines[sequence_start:])
        lengths = set(map(len, sequences))
        if self._current_block == first_block and len(lengths) == 1:
            lines[first_line:] = chain.from_iterable(zip(*sequences, strict=True))
        return results

    @contextmanager
    def emit_for(
        self, start: Index, stop: Index, step: Index = 1, carried: Sequence[Value] = ()
    ) -> Iterator[LoopState]:
        """Emit a loop over `range(start, stop, step)`, with the initial values `carried`.

        After the `with` block, the yielded state holds the final values.
        """
        body, end = self._create_name("for"), self._create_name("end")
        initial_values = [to_value(start), *carried]
        self._emit_conditional_jump(self.compare("slt", start, stop), body, end)
        preheader = self._current_block
        self._start_block(body)
        # The phi instructions are completed below, when the body has produced its values.
        first_phi_line = len(self._lines)
        index, *carried_phis = [self.emit_value(value.type, "") for value in initial_values]
        state = LoopState(index, carried_phis)
        yield state
        next_index = self.emit_index_op("add nsw", index, step)
        self._emit_conditional_jump(self.compare("slt", next_index, stop), body, end)
        latch = self._current_block
        phis = [
            f"phi {initial.type} [{initial.text}, %{preheader}], [{updated.text}, %{latch}]"
            for initial, updated in zip(initial_values, [next_index, *state.carried], strict=True)
        ]
        for line_index, phi in enumerate(phis, first_phi_line):
            self._lines[line_index] += phi
        self._start_block(end)
        state.index, *state.carried = (
            self.emit_value(value.type, phi)
            for value, phi in zip(initial_values, phis, strict=True)
        )

    @contextmanager
    def emit_while(self) -> Iterator[str]:
        """Emit `while True`. Branch to the yielded label to break."""
        body, end = self._create_name("while"), self._create_name("end")
        self.emit_statement(f"br label %{body}")
        self._start_block(body)
        yield end
        self.emit_statement(f"br label %{body}")
        self._start_block(end)

    @contextmanager
    def emit_block(self) -> Iterator[str]:
        """Emit code that runs once. Branch to the yielded label to skip the rest of it."""
        end = self._create_name("end")
        yield end
        self.emit_statement(f"br label %{end}")
        self._start_block(end)

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        body = self._create_name("then")
        with self.emit_block() as end:
            self._emit_conditional_jump(condition, body, end)
            self._start_block(body)
            yield

    def emit_branch(self, label: str, condition: Value = TRUE) -> None:
        """Jump to `label` if `condition` is true, and otherwise fall through."""
        fallthrough = self._create_name("fallthrough")
        self._emit_conditional_jump(condition, label, fallthrough)
        self._start_block(fallthrough)

    def _emit_conditional_jump(self, condition: Value, true_label: str, false_label: str) -> None:
        self.emit_statement(f"br {condition}, label %{true_label}, label %{false_label}")

    def _start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._current_block = label

    def _create_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"
