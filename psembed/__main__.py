"""`python -m psembed`, and the file to hand to spark-submit."""

from psembed.pipeline.cli import main

if __name__ == "__main__":
    main()
