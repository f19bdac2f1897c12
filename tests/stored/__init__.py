"""Things that outlive a process, made for tests: tuning records, models and bundles' files."""
