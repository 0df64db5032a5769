import codecs
import json
import os
from pathlib import Path

import pytest

import opcost
from tests.reports.helpers import AWKWARD_NAMES, accelerated, counted, named, profiled

# Never write these again: they stand for the files that users have saved.
FORMAT_1 = Path(__file__).with_name("format-1.json")
FORMAT_1_RANKS = FORMAT_1.with_name("format-1-ranks.json")


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "report.json"
    profiled().save(path)
    return path


@pytest.mark.parametrize(
    "report",
    [
        counted(),
        profiled(),
        accelerated(),
        profiled().using({"rsqrt": 9}),
        named(*AWKWARD_NAMES),
        counted(width=10**25 + 1),
        opcost.Report(),
    ],
)
def test_a_report_loads_as_it_was_saved(report, tmp_path):
    report.save(tmp_path / "r.JSON")
    assert opcost.load(str(tmp_path / "r.JSON")) == report


def test_other_tools_find_the_format_and_totals(saved):
    document = json.loads(saved.read_text())
    assert document["format"] == 1
    assert document["totals"]["macs"] == 12 * 1000 * 1000 + 50_000_000


def test_a_profile_of_the_first_release_still_opens():
    """It is `opcost profile --backward --accelerate` of Linear(64, 64), a norm and a gate, on 4096x64."""
    report = opcost.load(FORMAT_1)
    assert report.forward.macs == report.backward.macs == 4096 * 64 * 64
    assert report.params == 64 * 64 + 3 * 64
    assert report.by_module()["norm"].seconds > report.by_module()["norm"].floor_seconds > 0
    assert (report.findings[0].op, report.findings[0].module) == ("aten.var_mean", "norm")
    assert [swap.module for swap in report.accelerated.swaps] == ["norm"]


def test_a_gathered_count_of_the_first_release_still_opens():
    """It is Linear(4, 8) on one row and on two, after which the two ranks all-reduce 8 floats."""
    report = opcost.load(FORMAT_1_RANKS)
    assert [rank.cost.macs for rank in report.ranks] == [32, 64]
    assert report.by_collective()["all_reduce"].bytes == 2 * 8 * 4


@pytest.mark.parametrize("path", [FORMAT_1, FORMAT_1_RANKS], ids=lambda path: path.name)
def test_every_key_of_the_first_release_is_still_read_and_written(path, tmp_path):
    opcost.load(path).save(tmp_path / "again.json")
    assert _holds(json.loads((tmp_path / "again.json").read_text()), json.loads(path.read_text()))


def _holds(new, old):
    """Whether every old key is still read and written, with its value."""
    if isinstance(old, dict):
        return all(key in new and _holds(new[key], old[key]) for key in old)
    return len(new) == len(old) and all(map(_holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_windows_encodings_load(tmp_path, mark, encoding, newline):
    report, path = named(*AWKWARD_NAMES), tmp_path / "r.json"
    report.save(path)
    text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
    path.write_bytes(mark + text.replace("\n", newline).encode(encoding))
    assert opcost.load(path) == report


def test_sorting_the_keys_keeps_the_order_of_modules(saved):
    saved.write_text(json.dumps(json.loads(saved.read_text()), sort_keys=True))
    assert str(opcost.load(saved)) == str(profiled())


def test_keys_from_a_later_release_are_skipped(saved):
    document = json.loads(saved.read_text())
    document["energy"] = document["entries"][0]["joules"] = 1.5
    saved.write_text(json.dumps(document))
    assert opcost.load(saved) == profiled()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(format=2), "format 2.*upgrade opcost"),
        (lambda d: d.pop("format"), "not an opcost report"),
        (lambda d: d.pop("entries"), "entries is missing"),
        (lambda d: d["entries"].pop(), "totals.macs is 62000000, but the rest adds up to 12000000"),
        (lambda d: d["entries"][1].pop("op"), r"entries\[1\].op is missing"),
        (
            lambda d: d["entries"][1]["cost"].update(macs="many"),
            r"entries\[1\].cost.macs should be a whole number",
        ),
        (lambda d: d["entries"][1].update(calls=1.5), r"entries\[1\].calls should be a whole number"),
        (lambda d: d["entries"][1].update(seconds=float("nan")), r"seconds should be a number"),
        (lambda d: d["entries"][1].update(phase="sideways"), "phase should be one of forward"),
        (lambda d: d.update(modules={}), "modules should be a list"),
        (lambda d: d["convention"].update(weights={}), "weights lacks"),
        (lambda d: d["measurement"]["ceilings"].update(levels=[]), "lacks a rate"),
    ],
)
def test_a_wrong_report_gets_a_clear_message(saved, change, message):
    document = json.loads(saved.read_text())
    change(document)
    saved.write_text(json.dumps(document))
    with pytest.raises(opcost.OpcostError, match=message):
        opcost.load(saved)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b'{"format": 1, "entr', "damaged.*line 1"),
        (b"<!doctype html>", "only a report saved as .json"),
        (b"\x80\x04\x95binary", "not text"),
        (b"[1, 2]", "not an opcost report"),
        (b'{"format": 1, "format": 3}', "two values"),
    ],
)
def test_a_wrong_file_gets_a_clear_message(saved, data, message):
    saved.write_bytes(data)
    with pytest.raises(opcost.OpcostError, match=f"report.json.*{message}"):
        opcost.load(saved)


@pytest.mark.parametrize(("name", "message"), [("r.txt", "end it in .json"), ("no/r.json", "no folder")])
def test_a_wrong_path_gets_a_clear_message(tmp_path, name, message):
    with pytest.raises(opcost.OpcostError, match=message):
        counted().save(tmp_path / name)
    with pytest.raises(opcost.OpcostError, match="can't read"):
        opcost.load(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_path_with_a_nul_character_is_refused():
    for use in (counted().save, opcost.load):
        with pytest.raises(opcost.OpcostError, match="NUL"):
            use("r\0.json")


@pytest.mark.parametrize("suffix", [".json", ".html", ".csv", ".md"])
@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch, suffix, failing):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    path = tmp_path / f"r{suffix}"
    path.write_text("old")
    monkeypatch.setattr(os, failing, disk_full)
    with pytest.raises(opcost.OpcostError, match="No space left"):
        profiled().save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX links and modes")
def test_saving_keeps_a_link_and_a_mode(saved):
    saved.chmod(0o640)
    link = saved.with_name("link.json")
    link.symlink_to(saved)
    counted(blocks=1).save(link)
    assert link.is_symlink()
    assert (opcost.load(saved), saved.stat().st_mode & 0o777) == (counted(blocks=1), 0o640)
