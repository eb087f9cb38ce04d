"""The tables that features add to the message table and the state table. They belong to schema version 2."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stampbus.transports.jobs import statements as job_statements
from stampbus.transports.keyed import statements as keyed_statements

_MAX_SUFFIX_LENGTH = 7
"""PostgreSQL truncates a name at 63 bytes, and the option `table_name` may take 55."""


@dataclass(frozen=True)
class FeatureTable:
    """The table `<table_name>_<suffix>`. In `columns`, `{id}` is a generated primary key, `{bytes}` a binary type."""

    suffix: str
    columns: Mapping[str, str]
    primary_key: str = ""
    """The columns of a composite primary key."""
    indexes: Mapping[str, str] = field(default_factory=dict)
    """The columns of each index `<table_name>_<key>`."""

    def __post_init__(self) -> None:
        if long_suffixes := [name for name in (self.suffix, *self.indexes) if len(name) > _MAX_SUFFIX_LENGTH]:
            raise ValueError(f"The suffix {long_suffixes[0]!r} is longer than {_MAX_SUFFIX_LENGTH} characters")


KEYED_TABLE = FeatureTable("keyed", keyed_statements.COLUMNS, indexes=keyed_statements.INDEXES)

FEATURE_TABLES: list[FeatureTable] = [
    KEYED_TABLE,
    FeatureTable("jobs", job_statements.JOB_COLUMNS, indexes=job_statements.JOB_INDEXES),
    FeatureTable("members", job_statements.MEMBER_COLUMNS, job_statements.MEMBER_KEY),
]
"""`Schema.apply` creates those that are missing: at set-up, and with `auto_setup` when a statement misses one."""
