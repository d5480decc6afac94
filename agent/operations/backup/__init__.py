"""Creates, schedules and restores backups."""
