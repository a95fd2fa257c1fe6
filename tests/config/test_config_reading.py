"""Files, overrides and units, each on its own."""

import tracemalloc

import pytest
import yaml
from omegaconf import OmegaConf

from launcher.base.problems import Refused
from launcher.config.files import MAX_BYTES, read_map
from launcher.config.hydra.loader import Loader
from launcher.config.hydra.overrides import Setting, parse
from launcher.config.units import seconds, size_bytes
from launcher.config.values import plain

CLEAN = "name: données\nlr: 1e-4\nlayers: [1, 2]\nmodel:\n  note: |\n    two\n    lines\n"


def read(tmp_path, data, name="file.yaml"):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return plain(read_map(tmp_path / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_saved_on_windows_read_as_clean_ones(tmp_path, encoding, newline):
    expected = {"name": "données", "lr": 1e-4, "layers": [1, 2], "model": {"note": "two\nlines\n"}}
    assert read(tmp_path, CLEAN.replace("\n", newline).encode(encoding)) == expected


def test_yaml_reads_as_omegaconf_reads_it(tmp_path):
    text = "base: &b {a: 1e-4, b: 1234e56, c: no, d: '1', e: 0x1f, f: 1_000, g: ~, h: .inf, i: 2024-01-02, j: -.5e+1}\n"
    text += "more: {<<: *b, a: !!str 2, k: !!float 3, l: 1., m: On, n: '', o: 1e3}\n"
    expected = OmegaConf.to_container(OmegaConf.create(text))
    expected["base"]["j"] = expected["more"]["j"] = -5.0
    assert repr(read(tmp_path, text)) == repr(expected)


@pytest.mark.parametrize("text", ["4:00:00", "12:00:00", "30:00", "04:00:00", "0123"])
def test_clock_times_and_leading_zeros_stay_text(tmp_path, text):
    assert read(tmp_path, f"value: {text}") == {"value": text}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("f.yaml", BOMB, "line 6: aliases expand"),
        ("f.yaml", "a: &a [*a]", "no complete anchor"),
        ("f.yaml", "a: " + "[" * 100_000, "nest"),
        ("f.yaml", "a: " + "[" * 60 + "]" * 60, "nested more than 50"),
        ("f.json", "[" * 100_000, "nested more than 50"),
        ("f.json", '{"a":' * 60 + "1" + "}" * 60, "nested more than 50"),
        ("f.yaml", "# " + "x" * 10_000_000, "limit of 10 MB"),
        ("f.yaml", "a: 1\na: 2", "line 2: the key a appears twice"),
        ("f.json", '{"a": 1, "a": 2}', "twice"),
        ("f.json", '{"a": 1,}', "comma"),
        ("f.json", "// note\n{}", "no comments"),
        ("f.yaml", "```yaml\na: 1\n```", "Remove the ```"),
        ("f.yaml", "a:\n\tb: 1", "not tabs"),
        ("f.yaml", "a: !!python/tuple [1]", "not plain YAML"),
        ("f.yaml", "a: 1\n---\nb: 2", "2 YAML documents"),
        ("f.yaml", "- a", "key: value"),
        ("f.yaml", b"\x7fELF\x02\x01\x00\x81", "encoding|key: value"),  # an installed detector may find an encoding
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused(tmp_path, name, data, message):
    with pytest.raises(Refused, match=message):
        read(tmp_path, data, name)


@pytest.mark.parametrize("text", [BOMB, "a: " + "[" * 1000 + "]" * 1000], ids=["aliases", "depth"])
def test_yaml_is_parsed_no_further_than_the_limit_that_it_breaks(tmp_path, monkeypatch, text):
    events = list(yaml.parse(text))
    unread = iter(events)
    monkeypatch.setattr(yaml, "parse", lambda *_, **__: unread)
    with pytest.raises(Refused, match="more than"):
        read(tmp_path, text)
    assert len(events) / 2 < len(list(unread)) < len(events)


def test_a_huge_file_is_refused_without_being_read_whole(tmp_path):
    with open(tmp_path / "huge.yaml", "wb") as file:
        file.truncate(10 * MAX_BYTES)
    tracemalloc.start()
    try:
        with pytest.raises(Refused, match="limit of 10 MB"):
            read_map(tmp_path / "huge.yaml")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * MAX_BYTES


def test_no_break_spaces_from_a_web_page_read_as_spaces(tmp_path):
    assert read(tmp_path, "a:\n\xa0\xa0b:\xa01\n\xa0\xa0c: x\xa0y") == {"a": {"b": 1, "c": "x\xa0y"}}


def test_a_yaml_error_does_not_quote_the_line(tmp_path):
    with pytest.raises(Refused) as refused:
        read(tmp_path, "HF_TOKEN: hf_abcdefgh: x")
    assert "hf_abcdefgh" not in str(refused.value)


@pytest.mark.parametrize(
    "text",
    ["~/données:/data", "epoch=3-step=90.ckpt", "run(1)", "it's", "loss=([0-9.]+)", "a b", "007", "5%", "x;y", "<s>"],
)
def test_values_that_hydra_wants_quoted_work_as_typed(text):
    assert parse(f"k={text}").values == [text]
    assert parse(f"k=[{text}, 1]").values == [[text, 1]]
    assert parse(f"k={text},{text}x").values == [text, f"{text}x"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k", "key=value"),
        ("key = 1", "no spaces"),
        ("a..b=1", "one dot"),
        ("k=[1,2", "not closed"),
        ("k='open", "not closed"),
        ("k=1,,2", "empty"),
        ("k=rnage(3)", "did you mean range"),
        ("k=range(a)", "cannot read"),
        ("k=range(0)", "no values"),
        ("k=range(0,1,0)", "step is zero"),
        ("k=range(1000000000000)", "limit is 100,000"),
        ("k=shuffle(range(0,1,1e-12))", "limit is 100,000"),
        ("k=" + "[" * 500 + "]" * 500, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_overrides_are_refused(text, message):
    with pytest.raises(Refused, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("90m", 5400), ("1h30m", 5400), ("1.5h", 5400), ("2 min", 120), ("4:00:00", 14400), ("48:00:00", 172800),
        ("1-00", 86400), ("1-02:30", 95400), ("1-02:30:01", 95401), ("01:02:30:01", 95401),
    ],
)  # fmt: skip
def test_durations(text, expected):
    assert seconds(text) == expected


@pytest.mark.parametrize(
    ("text", "message"), [("30", "30s or 30m"), ("4:00", "4h0m or 4m0s"), ("1h30", "not a"), ("-1h", "not a")]
)
def test_ambiguous_durations_show_both_readings(text, message):
    with pytest.raises(ValueError, match=message):
        seconds(text)


def test_sizes():
    assert size_bytes("16G") == size_bytes("16 GiB") == size_bytes("16384mb") == 16 << 30
    with pytest.raises(ValueError, match="16G or 16M"):
        size_bytes("16")


@pytest.mark.parametrize("name", ["pool", "pool.yaml", "/cluster/pool@_here_"])
def test_a_group_file_may_extend_the_built_in_of_its_name(tmp_path, name):
    (tmp_path / "conf/cluster").mkdir(parents=True)
    (tmp_path / "conf/cluster/pool.yaml").write_text(f"defaults: [{name}]\nslots: 3")
    cluster = Loader(project=tmp_path).load_groups([Setting("", "cluster", "pool")], [])[1].tree["cluster"]
    assert cluster == {"executor": "pool", "slots": 3}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_is_an_empty_map(tmp_path, caplog, encoding):
    assert (read(tmp_path, "".encode(encoding)), caplog.text) == ({}, "")
