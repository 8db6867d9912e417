"""The cases that a spec stands for, and their inputs."""
