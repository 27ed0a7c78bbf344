import doctest
import inspect

import pytest

import paddle_moe_dispatch as pmd

PUBLIC = [getattr(module, name) for module in (pmd, pmd.compat) for name in module.__all__]
FUNCTIONS = [one for one in PUBLIC if inspect.isfunction(one)]
CLASSES = [one for one in PUBLIC if inspect.isclass(one)]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda one: one.__name__)
def test_arguments_and_results_are_described(function):
    names = list(inspect.signature(function).parameters)
    assert "Returns:" in function.__doc__
    assert [name for name in names if f"\n    {name}: " not in inspect.getdoc(function)] == []


@pytest.mark.parametrize("public", FUNCTIONS + CLASSES, ids=lambda one: one.__name__)
def test_examples_run(place, public):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(public, globs={}):
        runner.run(test)
    assert runner.tries > 0 and runner.failures == 0
