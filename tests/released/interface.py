"""Describes functions, classes and commands as interface.yaml does, and finds what they have lost since."""

import dataclasses
import inspect
from unittest import mock

import typer.core

import sut.cli

PROTOCOL_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")
Parameter = inspect.Parameter


def imported(dotted_name):
    """By a real import statement, which finds lazy names and submodules too."""
    module, _, name = dotted_name.rpartition(".")
    scope = {}
    exec(f"from {module} import {name}", scope)
    return scope[name]


def default_of(field):
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def spelled(value):
    """Unlike repr, it stays the same when a class gains a field or 120 becomes 120.0."""
    if dataclasses.is_dataclass(value):
        given = (
            each.name for each in dataclasses.fields(value) if getattr(value, each.name) != default_of(each)
        )
        changes = ", ".join(f"{name}={spelled(getattr(value, name))}" for name in given)
        return f"{type(value).__name__}({changes})"
    if type(value).__repr__ is object.__repr__:
        return f"{type(value).__name__}()"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def parameters_of(function, unbound=False):
    """Each as `name` or `name=default`, by the way that it can be passed."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {each.name: default_of(each) for each in fields if each.default_factory is not dataclasses.MISSING}
    kinds = {
        Parameter.POSITIONAL_ONLY: "positional_only",
        Parameter.POSITIONAL_OR_KEYWORD: "positional",
        Parameter.KEYWORD_ONLY: "keyword_only",
    }
    stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
    described = {}
    for each in list(inspect.signature(function).parameters.values())[1 if unbound else 0 :]:
        if each.kind in stars:
            described.setdefault("variadic", []).append(stars[each.kind])
        else:
            default = made.get(each.name, each.default)
            text = each.name if default is Parameter.empty else f"{each.name}={spelled(default)}"
            described.setdefault(kinds[each.kind], []).append(text)
    return described


def method_of(cls, name):
    """None for an attribute or a property."""
    member = getattr(cls, name, None)
    if not (inspect.isfunction(member) or inspect.ismethod(member)):
        return None
    if isinstance(inspect.getattr_static(cls, name), classmethod | staticmethod):
        return {"on_class": True} | parameters_of(member)
    return parameters_of(member, unbound=True)


def describe(thing):
    if not inspect.isclass(thing):
        return {"call": parameters_of(thing)}
    fields = [each.name for each in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    names = [name for name in dir(thing) if not name.startswith("_") or name in PROTOCOL_METHODS]
    methods = {name: method for name in names if (method := method_of(thing, name)) is not None}
    traits = {
        "assignable": fields and not thing.__dataclass_params__.frozen,
        "hashable": fields and thing.__hash__,
    }
    has_signature = not issubclass(thing, BaseException) or inspect.isfunction(thing.__init__)
    return {
        "call": parameters_of(thing) if has_signature else {"variadic": ["*"]},
        "fields": [name for name in fields if not name.startswith("_")],
        "attributes": [name for name in names if name not in methods and name not in fields],
        "methods": methods,
        "traits": [name for name, holds in traits.items() if holds],
    }


def _name(parameter):
    return parameter.partition("=")[0]


def _still_offered(released, current):
    """A parameter that had to be given may have gained a default."""
    return released in (current, _name(current))


def broken_calls(released, current):
    """The ways in which a call that was right would now fail, or mean something else."""
    old_unnamed, new_unnamed = released.get("positional_only", []), current.get("positional_only", [])
    old_places = old_unnamed + released.get("positional", [])
    new_places = new_unnamed + current.get("positional", [])
    new_keywords = current.get("positional", []) + current.get("keyword_only", [])
    for place, old in enumerate(old_places):
        new = new_places[place] if place < len(new_places) else "nothing"
        if not _still_offered(old, new):
            yield f"parameter {place + 1} was {old}, and is {new}"
    old_keywords = released.get("positional", []) + released.get("keyword_only", [])
    for old in old_keywords:
        if not any(_still_offered(old, new) for new in new_keywords):
            yield f"{old} is no longer a keyword"
    known = set(map(_name, old_unnamed + old_keywords))
    for new in new_unnamed + new_keywords:
        if "=" not in new and new not in known:
            yield f"{new} must now be given"
    for stars in set(released.get("variadic", [])) - set(current.get("variadic", [])):
        yield f"{stars}arguments are gone"
    if released.get("on_class") and not current.get("on_class"):
        yield "it now needs an instance"


def broken_uses(released, thing):
    current = describe(thing)
    if "call" in released:
        yield from broken_calls(released["call"], current["call"])
    fields = released.get("fields", [])
    if (kept := [name for name in current.get("fields", []) if name in fields]) != fields:
        yield f"the fields were {fields}, and are {kept}"
    for name in released.get("attributes", []):
        if name not in current["attributes"] + current["fields"]:
            yield f"{name} is no longer an attribute"
    for name, method in released.get("methods", {}).items():
        if name in current["methods"]:
            yield from (f"{name}: {fault}" for fault in broken_calls(method, current["methods"][name]))
        else:
            yield f"{name} is no longer a method"
    for trait in released.get("traits", []):
        if trait not in current["traits"]:
            yield f"it is no longer {trait}"
    for base in released.get("bases", []):
        if not issubclass(thing, imported(base)):
            yield f"it is no longer a subclass of {base}"


def root_command():
    """The parser that `sut.cli.main` runs, wherever it is built."""
    with mock.patch.object(typer.core.TyperGroup, "main", autospec=True) as parse:
        sut.cli.main([])
    return parse.call_args.args[0]


def describe_command(name):
    root = root_command()
    command = root.get_command(root.make_context("sut", [name], resilient_parsing=True), name)
    assert command, f"sut {name} is gone"
    arguments, flags = [], {}
    for each in command.params:
        takes = "switch" if getattr(each, "is_flag", False) else "value"
        takes += "s" if each.multiple or each.nargs == -1 else ""
        text = takes if each.required else f"{takes}={spelled(each.default)}"
        if each.param_type_name == "argument":
            arguments.append(text)
        else:
            flags[" ".join(each.opts + each.secondary_opts)] = text
    return {"arguments": arguments, "flags": flags}


def broken_command_lines(released, current):
    old_arguments, new_arguments = released["arguments"], current["arguments"]
    for place, old in enumerate(old_arguments):
        new = new_arguments[place] if place < len(new_arguments) else "nothing"
        if not _still_offered(old, new):
            yield f"argument {place + 1} was {old}, and is {new}"
    if any("=" not in new for new in new_arguments[len(old_arguments) :]):
        yield "a further argument must now be given"
    flag_of = {spelling: flag for flag in current["flags"] for spelling in flag.split()}
    kept = set()
    for flag, old in released["flags"].items():
        name, *aliases = flag.split()
        if name not in flag_of:
            yield f"{name} is gone"
            continue
        kept.add(flag_of[name])
        if not _still_offered(old, new := current["flags"][flag_of[name]]):
            yield f"{name} was {old}, and is {new}"
        yield from (
            f"{alias} no longer means {name}" for alias in aliases if flag_of.get(alias) != flag_of[name]
        )
    for flag, new in current["flags"].items():
        if flag not in kept and "=" not in new:
            yield f"{flag} must now be given"
