"""What each idea of the architecture is measured against. tests/test_baselines.py holds them to the product."""
