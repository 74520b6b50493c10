"""The lazy samples × features matrix: the only way to read data."""
