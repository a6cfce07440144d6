"""What drivers and Spark tasks use to talk to a tier."""
