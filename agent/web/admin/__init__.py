"""The administrator's pages, which mirror the operations commands of the CLI."""
