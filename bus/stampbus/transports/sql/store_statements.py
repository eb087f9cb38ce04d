"""The statements on the state table. Each returns the database's time, and the row's storage page if that is known."""

from stampbus.transports.sql.statements import quote_name


class StoreStatements:
    def __init__(self, table_name: str, now: str) -> None:
        self._table = table = quote_name(f"{table_name}_state")
        row_filter, page = self._build_row_filter(), self._build_page_expression()
        current_value = f"CASE WHEN expires_at > {now} THEN value ELSE '' END"
        assignments = f"value = :new, expires_at = {now} + :ttl"
        self.read = f"SELECT {now}, max({page}), coalesce(max({current_value}), '') FROM {table} WHERE {row_filter}"
        self.update = f"""
            UPDATE {table} SET {assignments} WHERE {row_filter} AND {current_value} = :expected
            RETURNING {now}, {page}"""
        self.insert = f"""
            INSERT INTO {table} (name, value, expires_at) VALUES (:key, :new, {now} + :ttl)
            ON CONFLICT (name) DO UPDATE SET {assignments} WHERE {table}.expires_at <= {now}
            RETURNING {now}, {page}"""
        self.delete_expired = f"DELETE FROM {table} WHERE expires_at <= {now}"

    def _build_row_filter(self) -> str:
        """Match the row of `:key`, which was last seen on `:page`."""
        return "name = :key"

    def _build_page_expression(self) -> str:
        return "NULL"
