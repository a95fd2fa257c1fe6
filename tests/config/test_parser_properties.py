"""Our parsers read back what was written, and answer any text with a value or a refusal.

PROPERTY_EXAMPLES=5000 searches at random, and for longer.
"""

import contextlib
import csv
import io
import json
import math
import os
import posixpath
import re

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from launcher.analysis.mixture.sheets import read_sheet
from launcher.analysis.mixture.tables import from_tables
from launcher.base.problems import Refused
from launcher.config import units
from launcher.config.hydra import overrides
from launcher.config.hydra.compose import Composition
from launcher.config.hydra.loader import Loader
from launcher.config.hydra.quoting import quote
from launcher.config.values import plain
from launcher.executors.slurm import allocation, queue
from launcher.executors.slurm.site import facts
from launcher.hardware.facts import Machine
from launcher.plan import queue as queue_files
from launcher.plan.paths import Paths, build_mounts
from launcher.plan.report import Report

LONG = int(os.environ.get("PROPERTY_EXAMPLES", 0))
searched = settings(
    max_examples=LONG or 150,
    derandomize=not LONG,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
HYDRA = OverridesParser.create()
TOKEN = "0123456789abcdef"


def texts(*pieces, size=10):
    """Mostly a parser's own vocabulary, since plain random text is turned away at its first character."""
    odd = ("0", "1", "60", "007", "9" * 5000, "²", "٣", " ", "\n", "\0", "\udc80", "é")
    piece = st.sampled_from(pieces) | st.sampled_from((*pieces, *odd)) | st.text(max_size=1)
    return st.lists(piece, max_size=size).map("".join)


def trees(leaves, names):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3), max_leaves=5
    )


@contextlib.contextmanager
def may_refuse():
    try:
        yield
    except Refused as refusal:
        assert refusal.problems and all(problem.key and problem.message for problem in refusal.problems)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def clock(count):
    return f"{count // 86400}-{count // 3600 % 24:02}:{count // 60 % 60:02}:{count % 60:02}"


@searched
@given(st.integers(0, 10**12), st.integers(0, 999))
@example(86400 * 10**6, 0)
def test_durations_read_back_in_every_spelling(count, milliseconds):
    spellings = [units.duration_text(count), clock(count), clock(count).replace("-", ":"), f" {count} Sec"]
    assert list(map(units.seconds, spellings)) == [count] * 4
    fraction = count % 10**6 + milliseconds / 1000
    assert units.seconds(units.duration_text(fraction)) == pytest.approx(fraction, abs=1e-4)


@searched
@given(st.integers(1, 10**9), st.sampled_from(["M", "mb", " MiB"]))
def test_sizes_read_back(megabytes, unit):
    assert (
        units.size_bytes(f"{megabytes}{unit}") == units.size_bytes(units.size_text(megabytes << 20)) == megabytes << 20
    )


@searched
@given(texts("1", "30", "0.0001", ":", "-", ".", "h", "m", "s", "ms", "d", "G", "K", "iB", "e9", size=6))
@example("0.0001K")
def test_any_text_is_a_duration_a_size_or_gets_advice(text):
    for read, least in ((units.seconds, 0), (units.size_bytes, 1)):
        try:
            assert least <= read(text) < math.inf
        except ValueError as error:
            assert "Write " in str(error)


_absolute = st.lists(
    st.text("ab é._-", min_size=1, max_size=3).filter(lambda part: part.strip(".")), min_size=1, max_size=3
)
_absolute = _absolute.map(lambda parts: "/" + "/".join(parts))


@searched
@given(_absolute, _absolute, _absolute, st.sampled_from(["", ":ro", ":rw"]))
def test_a_mount_translates_by_whole_components(source, target, rest, mode):
    report = Report()
    (mount,) = mounts = build_mounts(report, [("mount_x", f"{source}/:{target}{mode}")], "/home", "/base", None)
    assert (*vars(mount).values(), report.problems) == (source, target, mode == ":ro", [])
    paths = Paths(mounts, "/home")
    assert (paths.host(target + rest), paths.mounted_at(source + rest)) == (source + rest, target + rest)
    assert paths.host(f"{target}x{rest}") == f"{target}x{rest}"


@searched
@given(st.lists(texts("/a", "/", "~", "..", ".", ","), min_size=1, max_size=3), st.sampled_from([None, "podman"]))
def test_any_text_is_a_mount_or_a_problem(parts, runtime):
    report = Report()
    mounts = build_mounts(report, [("mount_x", ":".join(parts))], "/home", "/base", runtime)
    assert mounts or report.problems
    for path in (path for mount in mounts for path in (mount.source, mount.target)):
        assert path == posixpath.normpath(path) and path.startswith("/") and not path.startswith("//")


GRAMMAR = (*"'\"\\,[]{}():=$ \t", "a", "1", "-", ".", "e", "_", "${a}", "null", "True", "inf", "nan", "1e3", "~")
CALLS = ("range(", "choice(", "int(", "float(", "sort(", "glob(", "interval(", "tag(", "str(", "bool(", "1,", "3)", ")")
_scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts(*GRAMMAR, size=5)


@searched
@given(trees(_scalars, st.from_regex(r"k[a-z_]?", fullmatch=True)))
def test_a_quoted_value_reads_back_here_and_in_hydra(value):
    text = f"key={quote(value)}"
    axis = overrides.parse(text)
    assert not axis.swept
    assert repr(plain(axis.values[0])) == repr(HYDRA.parse_override(text).value()) == repr(value)


@searched
@given(st.lists(trees(_scalars, texts(*GRAMMAR, size=3)), min_size=2, max_size=3))
def test_a_sweep_of_quoted_values_reads_back_whatever_its_maps_names(values):
    try:
        text = ",".join(map(quote, values))
    except ValueError as error:
        assert "cannot name an entry" in str(error)
    else:
        assert repr(plain(overrides.parse(f"key={text}").values)) == repr(values)


@searched
@given(st.sampled_from(["@", "[@]", "{a:@}", "{k@:1}", "@,b", "[a,@ ]"]), texts(*GRAMMAR, "\\ ", "\\\\", "\\:", size=4))
@example("{a:@}", "b\\ ")
@example("{k@:1}", "b\\\\")
@example("{k@:1}", "\\a")
def test_what_hydra_reads_is_read_alike(frame, inside):
    """A map's names are text here, where Hydra would read a number or a bool, so they start with a k."""
    text = frame.replace("@", inside)
    assume(not re.search(r":[ \t]+([],}:]|$)|[ \t]:", text))  # Hydra's lexer makes the spaces around a colon part of it
    try:
        theirs = HYDRA.parse_override(f"key={text}")
    except (HydraException, ValueError):
        return
    values = map(theirs._convert_value, theirs.sweep_iterator()) if theirs.is_sweep_override() else [theirs.value()]
    assert json.dumps(plain(list(overrides.parse(f"key={text}").values))) == json.dumps(list(values))


@searched
@given(st.sampled_from(["key=", "zip=", "+a.b=", "~", ""]), texts(*GRAMMAR, *CALLS, *CALLS))
def test_any_text_is_an_override_or_refused(start, text):
    with may_refuse():
        assert overrides.parse(start + text).key


@pytest.fixture(scope="module")
def plan_queue(folder):
    """The real reader and planner, on one composition, which would otherwise take nearly all of the time."""
    (folder / "train.py").touch()
    (folder / "base.yaml").write_text("a: {b: 1}")
    typed = ["job.pass_params=set", "job=script", "cluster=pool", "job.script=train.py"]
    loader = Loader((), folder)
    composition = Composition(typed, loader, multirun=False)

    def plan(text):
        (folder / "jobs.json").write_text(text, errors="surrogateescape")
        machine = Machine("laptop", "/home", cpus=4, memory_bytes=1 << 30)
        return queue_files.plan_queue(folder / "jobs.json", [], look=lambda cluster: machine, project=folder)[1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue_files, "Loader", lambda *_: loader)
        patch.setattr(queue_files, "Composition", lambda *_, **__: composition)
        yield plan


@searched
@given(
    st.dictionaries(
        st.text("abc", min_size=1), st.integers() | st.booleans() | st.text("xz ,'é", min_size=1).map("<{}>".format)
    )
)
def test_queue_records_read_back_as_lists_and_as_maps(plan_queue, sets):
    records = [
        {"name": "list", "sets": [f"{key}={value}" for key, value in sets.items()]},
        {"name": "map", "sets": sets},
    ]
    plan = plan_queue(json.dumps(records))
    assert plan.problems == []
    assert [(run.run_name, run.program.params) for run in plan.runs] == [("list", sets), ("map", sets)]


_words = texts("a", "b", ".", "=", "/", "..", "[", "]", "${", "run:", "}", "base.yaml", "1", "~", size=5)
_json = trees(st.none() | st.booleans() | st.integers() | st.floats() | _words, _words)
_sets = st.lists(st.builds("{}={}".format, _words, _words), max_size=2) | _json
_record = st.fixed_dictionaries({"name": st.just("a") | _json}, optional={"configs": _json, "sets": _sets})


@searched
@given(st.lists(_record | _json, min_size=1, max_size=2).map(json.dumps) | texts(*'[]{}":,', "name"))
@example(json.dumps([{"name": "a", "sets": ["a=[\udc80"]}]))
def test_any_queue_file_is_planned_or_refused(plan_queue, text):
    with may_refuse():
        plan = plan_queue(text)
        assert plan.problems or len(plan.runs) == plan.total


_name = st.text("abgpu0-_.", min_size=1, max_size=5).map("x{}".format)
_noise = st.text(st.characters(exclude_characters="\n"), max_size=8)


@searched
@given(st.dictionaries(st.integers(0, 10**6), st.sampled_from(["PENDING", "RUNNING", "FAILED"])), _noise)
def test_squeue_reads_back_whatever_the_folder_is_called(states, name):
    lines = [f"7_{index}|{state}|None|/{name}/.launcher/slurm/{TOKEN}/job.sh" for index, state in states.items()]
    expected = {(TOKEN, index): queue.Job(f"7_{index}", state, "None") for index, state in states.items()}
    assert queue.parse_jobs("\n".join([name, *lines, ""])) == expected


@searched
@given(_name, st.integers(1, 10**8), st.integers(2, 10**7), st.dictionaries(_name, st.integers(1, 16)), _noise)
def test_sinfo_and_scontrol_read_back(name, limit, megabytes, gpus, comment):
    gres = ",".join(f"gpu:{kind}:{count}(S:0,1)" for kind, count in gpus.items()) or "(null)"
    shapes = facts.parse_nodes("".join(f"{name}|node{node}|8|{megabytes}|{gres}\n" for node in (1, 2)))
    shown = clock(limit).removeprefix("0-")
    assert facts.parse_partitions(f"PartitionName={name} MaxTime={shown} State=UP\n", shapes) == (
        facts.Partition(name, (facts.Shape(2, 8, megabytes << 20, gpus),), limit),
    )
    fields = allocation.parse_fields(
        f"JobState=RUNNING Restarts=0 TimeLimit={shown} Comment={comment} JobState=TIMEOUT"
    )
    assert (allocation.parse_time(fields["TimeLimit"]), allocation.stop_reason(fields, 0)) == (limit, None)


_cell = texts("gpu", ":", "_", "-", "+", "(", ")", ",", "1", "COMPLETING", "2025-01-01T00:00:00", "Z", size=3)
_cell = _cell.map(lambda text: text[:40])  # Slurm's numbers have at most 64 bits
_KEYS = ("PartitionName", "MaxTime", "MaxNodes", "MaxArraySize", "JobState", "Restarts", "PreemptTime", "EndTime")


@searched
@given(st.lists(_cell, min_size=5, max_size=5), st.dictionaries(st.sampled_from(_KEYS), _cell))
@example(["1"] * 5, {"Restarts": "N/A"})
@example(["1"] * 5, {"JobState": "COMPLETING", "PreemptTime": "2025-01-01T00:00+00:00", "EndTime": "2025-01-01T00:00"})
def test_no_answer_of_slurms_raises(cells, fields):
    row, line = "|".join(cells), " ".join(f"{key}={value}" for key, value in fields.items())
    assert len(queue.parse_jobs(f"{row}/.launcher/slurm/{TOKEN}/job.sh")) <= 1
    assert all(each.shapes is not None for each in facts.parse_partitions(line, facts.parse_nodes(row)))
    assert facts.parse_array_size(line) >= 0
    assert allocation.stop_reason(allocation.parse_fields(line), 0) in (
        None,
        "preempted",
        "timeout",
        "lost",
        "cancelled",
    )


_rows = st.lists(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2), min_size=1, max_size=4
)


@searched
@given(
    _rows, st.sampled_from(",;\t"), st.sampled_from(".,"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.data()
)
def test_a_table_reads_back_however_it_was_saved(folder, rows, delimiter, mark, encoding, data):
    names = ["web", "x" + data.draw(st.text('aé,;|"', max_size=3))]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=data.draw(st.sampled_from(["\n", "\r\n"])))
    writer.writerow(["index", *names])
    writer.writerows([index, *(repr(cell).replace(".", mark) for cell in row)] for index, row in enumerate(rows))
    (folder / "table.csv").write_bytes(text.getvalue().encode(encoding))
    sheet = read_sheet(str(folder / "table.csv"))
    assert [[sheet.value(row, name) for name in names] for row in sheet.rows] == rows


_table = st.lists(
    st.lists(texts("index", "a", "1", "0.5", "total", "nan", "%", '"', "e999", ".", "-", "#", size=2), max_size=3),
    max_size=4,
)


@searched
@given(st.sampled_from([[], [["index", "a", "b"]]]), _table, st.sampled_from(",;"), st.binary(max_size=2))
def test_any_table_gives_mixtures_or_is_refused(folder, headings, rows, delimiter, start):
    text = "\n".join(map(delimiter.join, headings + rows))
    (folder / "any.csv").write_bytes(start + text.encode(errors="surrogateescape"))
    with may_refuse():
        found = from_tables(str(folder / "any.csv"), str(folder / "any.csv"), ["a"], None)
        assert all(math.isclose(sum(weights), 1) for weights in found.weights)
