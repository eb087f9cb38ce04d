"""Base classes with postponed annotations, whose names the modules of their subclasses do not import."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

EntityT = TypeVar("EntityT")
MessageT = TypeVar("MessageT")


class Pool: ...


@dataclass
class Repository(Generic[EntityT]):
    pool: Pool


@dataclass
class PoolUser:
    pool: Pool
    replica: Pool | None = None


@dataclass
class GenericHandler(Generic[MessageT, EntityT]):
    repository: Repository[EntityT]

    def __call__(self, message: MessageT, repository: Repository[EntityT] | None):
        return self.repository, repository
