"""Every setting's default, check and help. Flags, config files and the Python API all come from here."""
