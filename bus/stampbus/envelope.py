from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Generic, TypeVar, final, overload

from stampbus.stamps import Stamp

M = TypeVar("M")
M_co = TypeVar("M_co", covariant=True)
S = TypeVar("S", bound=Stamp)


_allocate = object.__new__


@final
class Envelope(Generic[M_co]):
    """An immutable pair of a message and its stamps. Stamps are looked up by exact class, not by base class."""

    __slots__ = ("_last_by_class", "_message", "_stamps")

    def __init__(self, message: M_co, stamps: Iterable[Stamp] = ()) -> None:
        self._message = message
        self._stamps = tuple(stamps)
        self._last_by_class: dict[type[Stamp], Any] = _index_stamps({}, self._stamps)

    @overload
    @staticmethod
    def wrap(message: Envelope[M], *stamps: Stamp) -> Envelope[M]: ...
    @overload
    @staticmethod
    def wrap(message: M, *stamps: Stamp) -> Envelope[M]: ...
    @staticmethod
    def wrap(message: Any, *stamps: Stamp) -> Envelope[Any]:
        """Return an envelope with `stamps` added. If `message` is an envelope, it is copied and not nested."""
        if isinstance(message, type):
            raise TypeError(f"Expected a message, got its class. Give an instance: {message.__qualname__}(...)")
        return message.with_stamps(*stamps) if type(message) is Envelope else Envelope(message, stamps)

    @property
    def message(self) -> M_co:
        return self._message

    def with_stamps(self, *stamps: Stamp) -> Envelope[M_co]:
        envelope: Envelope[M_co] = _allocate(Envelope)
        envelope._message = self._message
        envelope._stamps = self._stamps + stamps
        envelope._last_by_class = _index_stamps(self._last_by_class.copy(), stamps)
        return envelope

    def without_all(self, kind: type[Stamp]) -> Envelope[M_co]:
        return Envelope(self._message, [stamp for stamp in self._stamps if type(stamp) is not kind])

    def last(self, kind: type[S]) -> S | None:
        return self._last_by_class.get(kind)

    def has_none_of(self, kinds: frozenset[type[Stamp]]) -> bool:
        return kinds.isdisjoint(self._last_by_class)

    @overload
    def all(self) -> list[Stamp]: ...
    @overload
    def all(self, kind: type[S]) -> list[S]: ...
    def all(self, kind: type[Stamp] | None = None) -> list[Any]:
        """Return the stamps of the class `kind`, or all stamps, in the order in which they were added."""
        return list(self._stamps) if kind is None else [stamp for stamp in self._stamps if type(stamp) is kind]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Envelope) and (self._message, self._stamps) == (other._message, other._stamps)

    def __repr__(self) -> str:
        return f"Envelope({self._message!r}, {self.all()!r})"


def _index_stamps(index: dict[type[Stamp], Stamp], stamps: tuple[Stamp, ...]) -> dict[type[Stamp], Stamp]:
    for stamp in stamps:
        if not isinstance(stamp, Stamp):
            raise TypeError(f"Expected an instance of a Stamp subclass, got {stamp!r}")
        index[type(stamp)] = stamp
    return index
