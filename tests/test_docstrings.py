"""Every public function, class and method has a docstring that gives each of its arguments."""

import inspect
import re

import pytest

import hypermix_fast as hm
from hypermix_fast import data, ops
from hypermix_fast.engines.onnx.serving import SupportSet
from hypermix_fast.prediction.contact_sheet import ContactSheet


def public():
    named = {name: getattr(module, name) for module in (data, ops, hm) for name in module.__all__}
    for name, value in (named | {"ContactSheet": ContactSheet, "SupportSet": SupportSet}).items():
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            continue
        if not value.__module__.startswith("hypermix_fast"):
            continue
        yield pytest.param(value, id=name)
        for method in vars(value) if inspect.isclass(value) else ():
            if (
                not method.startswith("_")
                and callable(member := getattr(value, method))
                and inspect.isroutine(member)
            ):
                yield pytest.param(member, id=f"{name}.{method}")


@pytest.mark.parametrize("function", list(public()))
def test_a_docstring_gives_every_argument(function):
    text = inspect.cleandoc(function.__doc__ or "")
    assert text
    is_error = inspect.isclass(function) and issubclass(function, Exception)
    arguments = set() if is_error else set(inspect.signature(function).parameters) - {"self"}
    section = re.search(r"(?ms)^Args:\n(.*?)(?=^\S|\Z)", text)
    assert set(re.findall(r"(?m)^    \**(\w+): \S", section[1] if section else "")) == arguments
