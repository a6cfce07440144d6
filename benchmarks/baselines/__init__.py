"""A baseline for each design choice. tests/test_baselines.py checks that they compute what psembed does."""
