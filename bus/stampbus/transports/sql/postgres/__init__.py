"""PostgreSQL, on psycopg."""
