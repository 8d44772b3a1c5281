"""Counts the bytes that a compiled program's kernels read and write, from its HLO text."""

import dataclasses
import math
import re

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
# These only name or pass on a buffer.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    size: int
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str:
        return re.findall(pattern, self.attributes)[0]


_Computation = dict[str, _Instruction]


def traffic(hlo: str) -> int:
    """The sizes of each kernel's operands and results, summed. A loop's body counts for each trip.

    A kernel that takes or replaces one slice of an array is charged for that slice.
    """
    found = _COMPUTATION.findall(hlo)
    computations = {name: _parse(body) for _, name, body in found}

    def of_computation(computation: _Computation) -> int:
        return sum(of_instruction(each, computation) for each in computation.values())

    def of_instruction(instruction: _Instruction, around: _Computation) -> int:
        if instruction.opcode in _FREE:
            return 0
        if instruction.opcode == "while":
            trips = int(instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"'))
            return trips * of_computation(computations[instruction.attribute(r"body=%([\w.-]+)")])
        if instruction.opcode == "call":
            return of_computation(computations[instruction.attribute(r"to_apply=%([\w.-]+)")])
        whole = instruction.size + sum(around[name].size for name in instruction.operands)
        if instruction.opcode == "fusion":
            return whole - _untouched(computations[instruction.attribute(r"calls=%([\w.-]+)")])
        return whole

    return of_computation(next(computations[name] for is_entry, name, _ in found if is_entry))


def _parse(body: str) -> _Computation:
    return {
        name: _Instruction(
            name, _size(types, opcode), opcode, re.findall(r"%([\w.-]+)", inside), rest
        )
        for name, types, opcode, inside, rest in _INSTRUCTION.findall(body)
    }


def _size(types: str, opcode: str) -> int:
    arrays = _ARRAY.findall(types)
    if opcode == "custom-call":
        # The results after the first are cuDNN's or cuBLAS's workspace.
        arrays = arrays[:1]
    return sum(
        (1 if dtype == "pred" else int(re.sub(r"\D", "", dtype)) // 8)
        * math.prod(int(length) for length in shape.split(",") if length)
        for dtype, shape in arrays
    )


def _untouched(fusion: _Computation) -> int:
    """The bytes of a fusion's operands and results that lie outside the slices that it uses."""

    def users(name: str) -> list[_Instruction]:
        direct = [each for each in fusion.values() if name in each.operands]
        return [u for d in direct for u in (users(d.name) if d.opcode == "bitcast" else [d])]

    total = 0
    for parameter in (each for each in fusion.values() if each.opcode == "parameter"):
        using = users(parameter.name)
        if using and all(each.opcode in ("dynamic-slice", "slice") for each in using):
            total += max(parameter.size - sum(each.size for each in using), 0)
        elif [(e.opcode, e.size) for e in using] == [("dynamic-update-slice", parameter.size)]:
            total += 2 * parameter.size - fusion[using[0].operands[1]].size
    return total
