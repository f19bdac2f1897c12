"""From a scheduled definition to an object file."""
