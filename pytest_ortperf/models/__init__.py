"""Model files, their signatures and their inputs."""
