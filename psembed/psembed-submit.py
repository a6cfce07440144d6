#!/usr/bin/env python
"""The file to hand to spark-submit. It takes the arguments of the `psembed` command."""

from psembed.pipeline.cli import main

main(prog_name="psembed")
