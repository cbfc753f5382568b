"""The database: connections, tables, the audit log and backups."""
