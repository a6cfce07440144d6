"""What a user touches: the command, the Python API, settings, the order of stages and published runs."""
