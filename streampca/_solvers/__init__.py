"""One file for each solver, with its method beside its costs."""

from streampca._solvers.covariance import COVARIANCE
from streampca._solvers.gram import GRAM
from streampca._solvers.randomized import RANDOMIZED
from streampca._solvers.sketch import SKETCH
from streampca._solvers.svd import SVD

SOLVERS = {solver.name: solver for solver in (COVARIANCE, SVD, GRAM, RANDOMIZED, SKETCH)}
