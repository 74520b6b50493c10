"""accumulate and merge."""

from itertools import pairwise

import numpy as np
import pytest
import xarray as xr
from helpers import assert_variances, decaying, field, live, svd_pca
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from streampca import LayoutError, MissingDataError, PlanError, accumulate, fit, load, merge, plan

pytestmark = pytest.mark.usefixtures("every_cut")
DATA = field(60)


def part(data, **options):
    return accumulate(data, sample_dims="time", **options)


@given(
    edges=st.sets(st.integers(1, 59), max_size=4),
    solvers=st.lists(st.sampled_from(["covariance", "svd"]), min_size=5, max_size=5),
    baseline=st.sampled_from(
        [{}, {"groupby": "time.month", "detrend": "time"}, {"groupby": "time.season"}]
    ),
    random=st.randoms(),
)
@pytest.mark.slow
def test_merged_parts_equal_the_whole(edges, solvers, baseline, random):
    edges = [0, *sorted(edges), 60]
    pieces = [DATA[a:b].chunk(lon=4) for a, b in pairwise(edges)]
    pieces[0] = pieces[0].transpose("lon", "time", "lat").sortby("lat", ascending=False)
    parts = [part(piece, solver=solver, **baseline) for piece, solver in zip(pieces, solvers)]
    random.shuffle(parts)
    later = {"n_components": 3, "standardize": True, "feature_weights": "coslat"}

    model = fit(merge(parts), **later)

    whole = fit(DATA, sample_dims="time", solver="gram", **baseline, **later)
    assert_variances(model, whole.explained_variance.values, 1e-10)
    assert_allclose(model.reconstruct(DATA), whole.reconstruct(DATA), rtol=1e-10)


@pytest.mark.parametrize("solver", ["covariance", "svd"])
def test_this_year_is_added_to_stored_years(solver, tmp_path):
    options = {"groupby": "time.season", "detrend": "time", "solver": solver}
    merge([part(DATA[:20], **options), part(DATA[20:48], **options)]).save(tmp_path / "past")
    past = load(tmp_path / "past")
    total = merge([past, part(DATA[48:], **options)])
    assert (past.count, total.count, plan(total).passes) == (48, 60, 0)
    assert_allclose(total.covariance(), part(DATA, **options).covariance(), atol=1e-12)
    with pytest.raises(LayoutError, match="share samples.*2001-09-01"):
        merge([past, part(DATA[47:], **options)])


def test_the_covariance_is_labelled():
    statistics = part(DATA.chunk(time=7, lat=2))
    covariance = statistics.covariance()
    assert covariance.dims == ("lat", "lon", "lat_2", "lon_2")
    assert_allclose(
        covariance, xr.cov(DATA, DATA.rename(lat="lat_2", lon="lon_2"), "time"), atol=1e-12
    )
    assert_allclose(statistics.mean, DATA.mean("time"))
    both = part(
        xr.Dataset({"a": DATA, "b": 2 * DATA[:, 2, 2].drop_vars(["lat", "lon"])})
    ).covariance(ddof=0)
    assert_allclose(both[-1, -1], 4 * DATA[:, 2, 2].var())
    assert both["variable_2"].values[-1] == "b" and both["lat"].values[7] == DATA.lat[1]


def test_samples_are_told_apart_by_any_coordinate():
    members = [part((DATA + i).assign_coords(member=i)) for i in (0, 1)]
    assert merge(members).count == 120
    assert merge([part(DATA[::2]), part(DATA[1::2])]).count == 60
    x = decaying(40, 3)
    assert_variances(fit(merge([accumulate(x[:20]), accumulate(x[20:])])), svd_pca(x)[0])
    for twice in (members[0], accumulate(x)):
        with pytest.raises(LayoutError, match="Parts 1 and 2 share"):
            merge([twice, twice])


@pytest.mark.parametrize(
    "other, text",
    [
        (part(DATA[30:].assign_coords(lon=DATA.lon + 1)), "different grids"),
        (part(DATA[30:, :4]), "different grids"),
        (part(DATA[30:].rename("slp")), "variables"),
        (part(DATA[30:].assign_attrs(units="degC")), "units"),
        (part(DATA[30:], groupby="time.month"), "groupby"),
    ],
)
def test_unlike_parts_are_refused(other, text):
    with pytest.raises(LayoutError, match=text):
        merge([part(DATA[:30]), other])


def test_masks_that_differ_between_parts_are_gaps():
    later = DATA[30:].where(DATA.lat > -60)
    with pytest.raises(MissingDataError, match="gaps.*lat=-60"):
        merge([part(DATA[:30]), part(later)])
    with pytest.warns(UserWarning, match="Dropped 30"):
        model = fit(
            merge(part(x, missing="drop_samples") for x in (DATA[:30], later)), n_components=3
        )
    assert_variances(model, svd_pca(live(DATA[:30]))[0])


def test_what_was_said_of_the_parts_reaches_the_model(tmp_path):
    parts = [part(DATA[:20]), part(DATA[20:40]), part(DATA[40:])]
    parts[0]._metadata.diagnostics.update(warnings=["first", "both"], opened={"nodata": [-1]})
    parts[1]._metadata.diagnostics.update(warnings=["both", "second"], opened={"nodata": [-1]})
    del parts[2]._metadata.diagnostics["warnings"]  # As in those of an earlier release.
    merge(parts).save(tmp_path / "total")
    said = repr(fit(load(tmp_path / "total"))).splitlines()[-3:]
    assert said == [f"  warning: {text}" for text in ("first", "both", "second")]


def test_what_needs_the_data_is_refused():
    with pytest.raises(PlanError, match="Pass it to accumulate"):
        fit(part(DATA), groupby="time.month")
    with pytest.raises(PlanError, match="merge only under"):
        part(DATA, missing="fill_mean")
    with pytest.raises(PlanError, match="nothing to merge"):
        merge([])
    with pytest.raises(PlanError, match="models cannot"):
        merge([fit(np.eye(3), n_components=1)])
