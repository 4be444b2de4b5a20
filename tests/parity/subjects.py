"""Finds subjects in Keras's namespaces, and makes cases and objects of them."""

import inspect
import math
import random

from tests.parity import options
from tests.parity.records import Case, New, Pack


def classes(namespace, base):
    """The namespace's subclasses of `base`, without aliases."""
    found = (value for _, value in inspect.getmembers(namespace, inspect.isclass))
    return list(dict.fromkeys(value for value in found if issubclass(value, base) and value is not base))


def function_cases(namespace):
    """The namespace's functions of targets and predictions, each as itself and by each of its names."""
    members = inspect.getmembers(namespace, inspect.isfunction)
    found = {name: value for name, value in members if "y_true" in parameters(value)}
    distinct = [Case(value.__name__, value, use="as a function") for value in dict.fromkeys(found.values())]
    return distinct + [Case(value.__name__, name, use=f"by the name {name}") for name, value in found.items()]


def parameters(subject):
    found = inspect.signature(subject).parameters.values()
    return {each.name: each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def cases_of(subject, name=None, use=""):
    """The subject with its defaults, and with each value of each option."""
    name = name or subject.__name__
    known = parameters(subject)
    cases = [Case(name, subject, use=use)]
    for option, parameter in known.items():
        values = options.values(subject, parameter)
        if parameter.default is parameter.empty:
            values = values[1:]  # Every case has the first.
        companions = {key: value for key, value in options.COMPANIONS.get(option, {}).items() if key in known}
        cases += [Case(name, subject, {option: value, **companions}, use) for value in values]
    return cases


def make(subject, given):
    """An object with the given arguments, and values from the table for the others that it requires."""
    required = {}
    for name, parameter in parameters(subject).items():
        if parameter.default is parameter.empty and name not in given:
            required[name] = options.values(subject, parameter)[0]
    arguments = required | given
    if missing := [name for name, value in arguments.items() if value is options.UNKNOWN]:
        raise LookupError(f"tests/parity/options.py has no value for {missing} of {subject.__name__}.")
    return subject(**{name: value.make() if isinstance(value, New) else value for name, value in arguments.items()})


def in_packs(cases, size, build, ways_of, group_of):
    """Packs of at most `size` cases of one group, in a seeded order so that each is a fair sample."""
    packs = []
    for group in dict.fromkeys(map(group_of, cases)):
        own = [case for case in cases if group_of(case) == group]
        random.Random(group).shuffle(own)
        count = math.ceil(len(own) / size)
        packs += [Pack(f"{group}{n}", tuple(own[n::count]), build, ways_of(group)) for n in range(count)]
    return packs
