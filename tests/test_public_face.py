"""What an editor and `help` show: real types, and docstrings whose examples run."""

import doctest
import inspect
import typing
from dataclasses import fields

import pytest
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import streampca
from streampca import PlanError, StreamPCAError
from streampca._labels import keywords
from streampca._options import FitOptions

EXPORTS = {name: getattr(streampca, name) for name in streampca.__all__}
DOCUMENTED = {
    name: item
    for name, item in EXPORTS.items()
    if not (inspect.isclass(item) and issubclass(item, StreamPCAError | Warning))
}
CALLABLES = {name: item for name, item in DOCUMENTED.items() if inspect.isfunction(item)} | {
    f"{name}.{key}": member
    for name, kind in DOCUMENTED.items()
    if inspect.isclass(kind)
    for key, member in inspect.getmembers(kind)
    if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
}


def mentions_any(hint):
    if typing.is_typeddict(hint):
        return any(map(mentions_any, typing.get_type_hints(hint).values()))
    is_numpy = "ndarray" in str(typing.get_origin(hint))  # NumPy's own shapes are Any.
    return hint is typing.Any or (not is_numpy and any(map(mentions_any, typing.get_args(hint))))


@pytest.mark.parametrize("name", [*DOCUMENTED, *streampca.sklearn.__all__])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (DOCUMENTED.get(name) or getattr(streampca.sklearn, name)).__doc__
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 1 and not failed


@pytest.mark.parametrize("name", CALLABLES)
def test_arguments_and_results_are_typed_and_described(name):
    is_property = isinstance(CALLABLES[name], property)
    function = CALLABLES[name].fget if is_property else CALLABLES[name]
    hints = typing.get_type_hints(function, localns={"Axes": Axes, "Figure": Figure})
    parameters = set(inspect.signature(function).parameters) - {"self"}
    assert set(hints) == {*parameters, "return"}
    assert not any(map(mentions_any, hints.values()))
    text = inspect.getdoc(function)
    assert text and ("Parameters\n---" in text) == bool(parameters)
    assert ("Returns\n---" in text) == (not is_property and hints["return"] is not type(None))


def test_the_typed_options_are_the_real_ones():
    typed = typing.get_type_hints(keywords.PCAOptions)
    assert set(typed) == set(inspect.signature(streampca.fit).parameters) - {"data"}
    for spec in fields(FitOptions):
        if typing.get_origin(typed[spec.name]) is typing.Literal:
            assert set(typing.get_args(typed[spec.name])) == {*spec.metadata["metavar"].split("|")}


@pytest.mark.parametrize("call", [streampca.plan, streampca.hilbert])
def test_a_mistyped_option_gets_a_suggestion(call):
    with pytest.raises(PlanError, match="no option 'sample_dim'. Did you mean 'sample_dims'"):
        call([[1.0]], sample_dim=0)
