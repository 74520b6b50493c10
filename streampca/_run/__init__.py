"""Plans, passes, schedulers and devices."""
