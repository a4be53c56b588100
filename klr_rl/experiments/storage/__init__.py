"""Configuration files, output directories and the digests of inputs."""
