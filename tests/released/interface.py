"""Describes a command as interface.yaml does, and finds what it has lost since."""

from unittest import mock

import typer.core

import sut.cli


def spelled(value):
    """Unlike repr, it stays the same when 120 becomes 120.0."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _still_offered(released, current):
    """What had to be given may have gained a default."""
    return released in (current, current.partition("=")[0])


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
