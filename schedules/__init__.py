"""The built-in schedules, one to a file."""
