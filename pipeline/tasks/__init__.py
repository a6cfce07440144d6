"""The steps of each command that works on published runs."""
