"""`python -m psembed`."""

from psembed.pipeline.cli import main

if __name__ == "__main__":
    main()
