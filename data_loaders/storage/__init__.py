"""URLs, fsspec file systems, and retries of their operations."""
