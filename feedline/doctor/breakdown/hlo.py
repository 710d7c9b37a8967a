"""Finds the source of each instruction of a compiled XLA program.

The field numbers are those of OpenXLA's hlo.proto and xla_data.proto.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from feedline.doctor.breakdown.names import Frame
from feedline.doctor.breakdown.protobuf import Message

_CONTROL_FLOW = {"while", "call", "conditional"}
_FREE = {"parameter", "constant", "broadcast", "bitcast", "reshape", "tuple", "get-tuple-element"}
_COSTLY = {"dot", "convolution"}
# These join values that have nothing to do with each other.
_HUBS = {"parameter", "constant", "tuple"}
_MAX_NEIGHBOURS = 50


class InstructionSource(NamedTuple):
    path: str
    """The name scopes, and then the name of the framework's operation."""
    frames: tuple[Frame, ...] = ()
    """The Python calls that made it, the innermost first."""


class _Instruction(NamedTuple):
    opcode: str
    metadata: Message
    operands: list[int]
    computation: int
    called: list[int]


class Program:
    def __init__(self, proto: bytes) -> None:
        module = Message(proto)
        self.name = module.text(1)
        self.id = module.integer(5)
        self._instructions: dict[str, _Instruction] = {}
        self._computations = defaultdict[int, list[str]](list)
        self._neighbours = defaultdict[str, list[str]](list)
        self._callers: dict[int, str] = {}
        self._sources: dict[str, list[InstructionSource]] = {}
        for computation in module.messages(3):
            self._add(computation)
        self._stacks = _stacks(module.message(17))

    @functools.cached_property
    def is_one_line(self) -> bool:
        """True of the programs that JAX compiles for single operations, outside `jit`."""
        sources = [self._source(each) for each in self._instructions.values() if each.opcode not in _FREE]
        return len({source.frames[:1] for source in sources if source.frames}) <= 1

    def is_control_flow(self, name: str) -> bool:
        return name in self._instructions and self._instructions[name].opcode in _CONTROL_FLOW

    def sources(self, name: str) -> list[InstructionSource]:
        """The source of each operation that was fused into that instruction.

        One that the compiler added, such as a copy, has none. It counts as the nearest that has, or as its loop.
        """
        if name not in self._sources and name in self._instructions:
            caller = self._callers.get(self._instructions[name].computation)
            self._sources[name] = self._nearest_sources(name) or (self.sources(caller) if caller else [])
        return self._sources.get(name, [])

    def _nearest_sources(self, name: str) -> list[InstructionSource]:
        waiting = deque([name])
        seen = {name}
        while waiting:
            nearest = waiting.popleft()
            if sources := self._own_sources(self._instructions[nearest]):
                return sources
            if len(seen) < _MAX_NEIGHBOURS and self._instructions[nearest].opcode not in _HUBS:
                waiting += [other for other in self._neighbours[nearest] if other not in seen]
                seen.update(waiting)
        return []

    def _add(self, computation: Message) -> None:
        number = computation.integer(5)
        names = {}
        for each in computation.messages(2):
            name = each.text(1)
            names[each.integer(35)] = name
            called = each.packed_integers(38)
            self._instructions[name] = _Instruction(
                each.text(2), each.message(7), each.packed_integers(36), number, called
            )
            self._computations[number].append(name)
            self._callers |= dict.fromkeys(called, name)
        # Newer versions keep the computation's id in the upper half of an instruction's, but not of an operand's.
        names |= {key & 0xFFFFFFFF: name for key, name in names.items()}
        for name in self._computations[number]:
            for operand in filter(None, map(names.get, self._instructions[name].operands)):
                self._neighbours[name].append(operand)
                self._neighbours[operand].insert(0, name)

    def _own_sources(self, instruction: _Instruction) -> list[InstructionSource]:
        working = [each for each in self._inside(instruction) if each.opcode not in _FREE and each.metadata.text(2)]
        costly = [each for each in working if each.opcode in _COSTLY]
        return list(map(self._source, costly or working))

    def _inside(self, instruction: _Instruction) -> Iterator[_Instruction]:
        yield instruction
        if instruction.opcode == "fusion" or instruction.opcode in _CONTROL_FLOW:
            for computation in instruction.called:
                for name in self._computations[computation]:
                    yield from self._inside(self._instructions[name])

    def _source(self, instruction: _Instruction) -> InstructionSource:
        metadata = instruction.metadata
        innermost = (("", metadata.text(3), metadata.integer(4)),) if metadata.text(3) else ()
        return InstructionSource(metadata.text(2), self._stacks.get(metadata.integer(15), innermost))


def _stacks(index: Message) -> dict[int, tuple[Frame, ...]]:
    """The stack that ends at each frame, by its id. Ids start at 1, and a frame comes after its caller."""
    files = ["", *(name.decode(errors="replace") for name in index.repeated(1))]
    functions = ["", *(name.decode(errors="replace") for name in index.repeated(2))]
    places = [(functions[each.integer(2)], files[each.integer(1)], each.integer(3)) for each in index.messages(3)]
    stacks: dict[int, tuple[Frame, ...]] = {}
    for key, frame in enumerate(index.messages(4), 1):
        stacks[key] = (places[frame.integer(1) - 1], *stacks.get(frame.integer(2), ()))
    return stacks
