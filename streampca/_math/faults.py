"""What a kernel can find wrong with values. The API rewords these in the user's labels."""

from streampca._math.arrays import Ints


class GapsFound(Exception):
    """Some samples lack features that others have."""

    def __init__(self, present: Ints, n_rows: int, n_complete: int, is_final: bool) -> None:
        super().__init__(present, n_rows, n_complete, is_final)  # So that it pickles.
        self.present = present  # Samples with a value, for each feature from the first on.
        self.n_rows = n_rows  # Samples with any value.
        self.n_complete = n_complete
        self.is_final = is_final  # Whether the counts cover all the data.


class FeatureFault(Exception):
    """Something is wrong with one feature."""

    def __init__(self, feature: int) -> None:
        super().__init__(feature)
        self.feature = feature


class InfinityFound(FeatureFault):
    """A value is infinite, or too large to square."""


class WeightMissing(FeatureFault):
    """A feature has values, but its weight is NaN."""
