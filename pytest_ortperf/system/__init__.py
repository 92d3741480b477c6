"""Worker processes, the cache folder, locks, git, and what differs by operating system."""
