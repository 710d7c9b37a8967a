"""Reads the operations out of an XSpace, which is what the profilers of TensorFlow and JAX record.

The field numbers are those of OpenXLA's xplane.proto.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.doctor.breakdown.protobuf import Message, fields

MARK = "feedline mark"
"""The name of an event whose time is known on both the profiler's clock and Python's."""

_TF_OPERATION = re.compile(r"[\w./>-]+:\w+")
_XLA_OPERATION = re.compile(r"[\w.-]+")
_END = "end: "


class ProfiledOperation(NamedTuple):
    name: str
    """An instruction of an XLA program, or else TensorFlow's `scope/name:Type`."""
    program: tuple[str, int] | None = None
    """The name and the id of that program."""
    on_device: bool = False


class ProfileEvent(NamedTuple):
    start: float
    """In seconds after the mark."""
    end: float
    operation: ProfiledOperation


class Profile:
    def __init__(self, xspace: bytes) -> None:
        self._planes = Message(xspace).messages(1)

    def events(self) -> list[ProfileEvent]:
        events = [event for plane in self._planes for event in _Plane(plane).events()]
        mark = next((event.start for event in events if event.operation.name == MARK), None)
        if mark is None:
            return []
        return [ProfileEvent(start - mark, end - mark, what) for start, end, what in events if what.name != MARK]

    def programs(self) -> Iterator[bytes]:
        """The `HloModuleProto` of each XLA program that the profiler saved."""
        for plane in self._planes:
            if plane.text(2) == "/host:metadata":
                for entry in plane.messages(4):
                    for stat in entry.message(2).messages(5):
                        if hlo := stat.data(6):
                            yield Message(hlo).data(1)


class _Plane:
    """The events of the host, or of one device."""

    def __init__(self, plane: Message) -> None:
        self._lines = plane.messages(3)
        self._on_device = plane.text(2).startswith("/device:")
        self._names = _names_by_id(plane.messages(4)) if self._lines else {}
        self._stat_names = _names_by_id(plane.messages(5))
        self._stats: dict[bytes, tuple[str, Any]] = {}

    def events(self) -> Iterator[ProfileEvent]:
        wanted = {key for key, name in self._names.items() if self._on_device or _may_be_operation(name)}
        ends = defaultdict[str, list[float]](list)
        events = []
        for line in self._lines:
            origin = line.integer(3) * 1e-9
            for data in line.repeated(4):
                # Most events are the runtime's own, and there may be millions, so none is read further than needed.
                values = fields(data)
                _, key = next(values)
                if key not in wanted:
                    continue
                name = self._names[key]
                offset, duration, operation = self._read(name, values)
                if name.startswith(_END):
                    ends[name.removeprefix(_END)].append(origin + offset)
                elif operation:
                    events.append(ProfileEvent(origin + offset, origin + offset + duration, operation))
        for times in ends.values():
            times.sort()
        # On a CPU, an XLA operation may only hand its work to other threads. Another event then marks its end.
        for start, end, operation in events:
            times = ends[operation.name]
            index = bisect.bisect_left(times, start)
            yield ProfileEvent(start, max(end, times[index]) if index < len(times) else end, operation)

    def _read(self, name: str, values: Iterator[tuple[int, Any]]) -> tuple[float, float, ProfiledOperation | None]:
        """The offset and the duration of an event in seconds, and its operation if it is one."""
        named = not self._on_device and (name == MARK or ":" in name)
        picoseconds = {2: 0, 3: 0}
        stats: dict[str, Any] = {}
        for number, value in values:
            if number != 4:
                picoseconds[number] = value
            elif named or stats.keys() >= {"hlo_op", "hlo_module", "program_id"}:
                break
            else:
                stats.update([self._stat(value)])
        operation = ProfiledOperation(name) if named else None
        if "hlo_op" in stats:
            program = (stats.get("hlo_module", ""), stats.get("program_id", 0))
            operation = ProfiledOperation(stats["hlo_op"], program, self._on_device)
        elif "tf_op" in stats:
            operation = ProfiledOperation(stats["tf_op"], None, self._on_device)
        return picoseconds[2] * 1e-12, picoseconds[3] * 1e-12, operation

    def _stat(self, data: bytes) -> tuple[str, Any]:
        if data not in self._stats:
            stat = Message(data)
            value = self._stat_names.get(stat.integer(7)) or stat.text(5) or stat.integer(3) or stat.integer(4)
            self._stats[data] = (self._stat_names.get(stat.integer(1), ""), value)
        return self._stats[data]


def _names_by_id(entries: list[Message]) -> dict[int, str]:
    return {entry.integer(1): entry.message(2).text(2) for entry in entries}


def _may_be_operation(name: str) -> bool:
    return name == MARK or bool(_TF_OPERATION.fullmatch(name) or _XLA_OPERATION.fullmatch(name.removeprefix(_END)))
