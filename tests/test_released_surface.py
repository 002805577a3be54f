"""What the first release offered to scripts, command lines and dashboards. Later releases may only add to it.

Each `describe_*` function lists one part of today's surface, a fact a line. samples/released-surface.json holds what
the same functions gave for the first release, so a fact that is missing today has been removed or changed.
"""

import argparse
import asyncio
import inspect
import json
import os
import re
import shutil
import typing
from contextlib import suppress
from pathlib import Path
from unittest import mock

import aiohttp
import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

import perdure
from perdure import events
from perdure.cli import checkpoints, drill, flags, status
from perdure.monitoring import http, page
from perdure.monitoring.monitor import Monitor
from perdure.run.redaction import Redactor
from perdure.state.settings import StateSettings

RELEASED = Path(__file__).parent / "samples" / "released-surface.json"
ROUTES = ("/", "/healthz", "/readyz", "/metrics", "/progress", "/status", "/events")


def describe_signature(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    required, optional = [], []
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes any {'positional' if each.kind == each.VAR_POSITIONAL else 'keyword'} arguments"
            continue
        default = "" if each.default is each.empty else f"={each.default!r}"
        for form in {each.name, each.name + default}:  # a required argument may gain a default
            if each.kind != each.KEYWORD_ONLY:
                yield f"{name} takes {form} at position {position}"
            if each.kind != each.POSITIONAL_ONLY:
                yield f"{name} takes {form} by name"
        (optional if default else required).append(each.name)
    for count in range(len(optional) + 1):  # a call that gives these still works
        yield f"{name} requires ({', '.join(required + optional[:count])})"


def describe_members(kind):
    for base in (base for base in kind.__mro__ if base.__module__.startswith("perdure.")):
        assigned = re.findall(r"self\.(\w+)(?=(?:: [^=\n]+|(?:, self\.\w+)*) = )", inspect.getsource(base))
        for name in {*vars(base), *assigned, *inspect.get_annotations(base)}:
            if not name.startswith("_"):
                yield f"{kind.__name__}.{name}"
                if inspect.isfunction(method := vars(base).get(name)):
                    yield from describe_signature(f"{kind.__name__}.{name}", method)


def describe_names():
    from perdure.engine.metrics.best import Best
    from perdure.engine.metrics.meters import Meters

    for name in (*perdure.__all__, "HuggingFaceCallback"):
        value = getattr(perdure, name)
        yield f"perdure.{name}"
        if name not in ("Job", "Fatal"):  # `init` makes the one, and the other is a plain exception
            yield from describe_signature(name, value.__init__ if inspect.isclass(value) else value)
        if inspect.isclass(value) and not name.endswith("Callback"):  # only their trainers call the callbacks' hooks
            yield from describe_members(value)
    for returned_by_the_job in (Best, Meters):
        yield from describe_members(returned_by_the_job)


def describe_parser(parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for subcommand in action.choices.values():
                yield from describe_parser(subcommand)
            continue
        for name in action.option_strings or [action.dest]:
            yield f"{parser.prog} {name}: nargs={action.nargs}, default={action.default!r}"
            yield from (f"{parser.prog} {name}={choice}" for choice in action.choices or ())


def describe_flags():
    for main in (flags.parse, drill.main, status.main, checkpoints.main):
        with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
            with suppress(SystemExit):
                main(["--help"])
            yield from describe_parser(print_help.call_args.args[0])


def describe_variables():
    """Most names are made from the flags', so this notes what is looked up. The others stand in the source."""
    readers = {"perdure run": lambda: flags.parse(["train.py"]), "a plain script": StateSettings.from_environment}
    for reader, read in readers.items():
        with mock.patch.object(os.environ, "get", wraps=os.environ.get) as get:
            read()
        yield from (f"{reader} reads {call.args[0]}" for call in get.mock_calls if call.args[0].startswith("PERDURE_"))
    for path in Path(perdure.__file__).parent.rglob("*.py"):
        if path.name != "variables.py":  # those only pass between perdure's own processes
            yield from re.findall(r'"(PERDURE_\w+)"', path.read_text())


def describe_type(path, kind):
    match kind:
        case msgspec.inspect.StructType():
            yield f"{path}: {kind.tag_field}={kind.tag}" if kind.tag else f"{path}: object"
            for field in kind.fields:
                yield from describe_type(f"{path}.{field.encode_name}", field.type)
            # A new field needs a default, or the lines of an older events.jsonl are passed over.
            yield f"{path} requires ({', '.join(field.encode_name for field in kind.fields if field.required)})"
        case msgspec.inspect.UnionType():
            for member in kind.types:
                yield from describe_type(path, member)
        case msgspec.inspect.ListType():
            yield from describe_type(f"{path}[]", kind.item_type)
        case msgspec.inspect.DictType():
            yield from describe_type(f"{path}{{key}}", kind.key_type)
            yield from describe_type(f"{path}{{value}}", kind.value_type)
        case msgspec.inspect.LiteralType():
            yield from (f"{path}: {value!r}" for value in kind.values)
        case _:
            yield f"{path}: {type(kind).__name__.removesuffix('Type').lower()}"


def describe_events():
    for kind in typing.get_args(events.Event):
        yield from describe_type(kind.__name__, msgspec.inspect.type_info(kind))


def a_run_with_one_recovery():
    stages = dict.fromkeys(typing.get_args(events.Stage), 0.1)
    generation = [events.GenerationStarted(0, [1], True, 1, 1, 0), events.Initialized()]
    loop = [events.LoopStarted("train", 4, 4), events.Progressed(1, 0, 1, 9, {"loss": 1.0})]
    yield events.RunStarted("run", "folder", 1, None)
    yield events.Seated("host", "host", [events.Seat("host", "name", 0, 1)], 1)
    yield from (*generation, *loop, events.WorkerFailed(0, "name", "signal", "killed", "stack"))
    yield from (events.Restarting(1, 0, 1), *generation, events.Resumed(0, "memory", 1.0), *loop)
    yield from (events.SnapshotTaken(1, 8, 0.1), events.SnapshotCopied(1, 8, 0.1), events.StepTimes({0: stages}))
    yield events.CheckpointWritten(1, "path", ["best"], 8, 0.1)
    yield from (events.Straggling(0, "name", True, 0.1, 0.6, "data"), events.PhaseChanged("validation"))
    yield events.Progressed(2, 0, 2, 9, {"loss": 0.5})


async def fetch_routes(folder):
    """Each route's status, content type and text, from a real server with no workers behind it."""
    checkpoints = shutil.copytree(RELEASED.parent / "format-2" / "checkpoints", folder / "checkpoints")
    (manifest,) = checkpoints.glob("*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"names": ["best"]}))
    (folder / "metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    run_dir = mock.Mock(journal=lambda host: folder / "events.jsonl", path=folder, checkpoints=str(checkpoints))
    monitor = Monitor(run_dir, "host", True, Redactor([]))
    for number, event in enumerate(a_run_with_one_recovery(), 1):
        monitor.emit(msgspec.structs.replace(event, time=event.time + number))
    answers = {}
    with http.listen("127.0.0.1", 0) as listener:
        server = http.Server(listener, monitor)
        async with aiohttp.ClientSession(http.url_of(listener)) as client:
            for route in ROUTES:
                async with client.get(route) as answer:
                    answers[route] = answer.status, answer.content_type, await answer.text()
        server.close()
    monitor.close()
    return answers


def describe_json(path, value):
    if isinstance(value, dict):
        for key, member in value.items():
            yield from describe_json(f"{path}.{key}", member)
    elif isinstance(value, list):
        for member in value:
            yield from describe_json(f"{path}[]", member)
    else:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"


def describe_routes(answers):
    yield from (f"GET {route}: {code} {content_type}" for route, (code, content_type, _) in answers.items())
    for route in ("/progress", "/status"):
        yield from describe_json(route, json.loads(answers[route][2]))


def describe_metrics(answers):
    for family in text_string_to_metric_families(answers["/metrics"][2]):
        yield f"{family.name}: {family.type}"
        for sample in family.samples:
            yield f"{sample.name}{{{', '.join(sorted(sample.labels))}}}"
            yield from (f"{sample.name}: {name}={value}" for name, value in sample.labels.items() if name != "version")


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return asyncio.run(fetch_routes(tmp_path_factory.mktemp("run")))


def missing(part, today):
    return sorted(set(json.loads(RELEASED.read_text())[part]) - set(today))


def test_names_keep_their_signatures_and_members():
    assert missing("names", describe_names()) == []


def test_commands_keep_their_flags():
    assert missing("flags", describe_flags()) == []


def test_environment_variables_are_still_read():
    assert missing("variables", describe_variables()) == []


def test_events_keep_their_kinds_and_fields():
    assert missing("events", describe_events()) == []


def test_routes_keep_their_json_fields(answers):
    assert missing("routes", describe_routes(answers)) == []


def test_metrics_keep_their_names_and_labels(answers):
    assert missing("metrics", describe_metrics(answers)) == []


def test_the_status_page_reads_only_fields_that_are_served(answers):
    job = json.loads(answers["/status"][2])
    served = {"job": job, "seat": job["seats"][0], "failure": job["failures"][0], "checkpoint": job["checkpoints"][0]}
    for variable, fields in served.items():
        read = set(re.findall(rf"\b{variable}\.(\w+)", page.TEXT))
        assert read and read <= fields.keys()
