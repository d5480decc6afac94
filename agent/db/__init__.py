"""The SQL database: ORM models, transactions, queries, the event log and migrations."""
