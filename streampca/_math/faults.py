"""What the numerics can find wrong with values. The API rewords these in the user's labels."""

from streampca._math.counts import Counts


class GapsFound(Exception):
    """Some samples lack features that others have."""

    def __init__(self, counts: Counts, is_final: bool) -> None:
        super().__init__(counts, is_final)  # So that it pickles.
        self.counts = counts  # For each feature from the first on.
        self.is_final = is_final  # Whether the counts cover all the data.


class FeatureFault(Exception):
    """Something is wrong with one feature."""

    def __init__(self, feature: int) -> None:
        super().__init__(feature)
        self.feature = feature


class InfinityFound(FeatureFault):
    """A value is infinite, or too large to square."""


class FillFound(FeatureFault):
    """A value is one that files use to mean missing."""

    def __init__(self, feature: int, value: float) -> None:
        Exception.__init__(self, feature, value)  # So that it pickles.
        self.feature, self.value = feature, value


class IntegersRounded(FeatureFault):
    """A feature's integers are too long for float64."""


class NoFeatureComplete(Exception):
    """Every feature has a gap, and those with gaps are dropped."""


class GapFound(FeatureFault):
    """A feature has a gap, in a pass that keeps no counts."""


class WeightMissing(FeatureFault):
    """A feature has values, but its weight is NaN."""


class BaseMissing(FeatureFault):
    """A feature has values, but none in the base period."""


class GroupMissing(Exception):
    """A group has samples, but none with values in the base period."""

    def __init__(self, group: int) -> None:
        super().__init__(group)
        self.group = group
