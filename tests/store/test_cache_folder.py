"""The automatic cache as a store of bytes. Whatever is wrong with it reads as a miss."""

import os

import pytest

import kiln
from kiln.engine import settings
from kiln.engine.errors import KilnError
from kiln.engine.store import cache

CACHE = cache.Cache("abcdef")
A, B, C, D = (letter * 24 for letter in "abcd")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "my cache é"))
    return tmp_path / "my cache é"


def file_of(folder, name):
    (file,) = folder.glob(f"{name}-*")
    return file


@pytest.mark.parametrize(
    "damage", [lambda d: d[:-1], lambda d: d[:10], lambda d: b"", lambda d: bytes(len(d)), lambda d: d[:-1] + b"?"]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    CACHE.write(A, b"graph")
    file_of(folder, A).write_bytes(damage(file_of(folder, A).read_bytes()))
    assert CACHE.read(A) is None
    CACHE.write(A, b"graph")
    assert CACHE.read(A) == b"graph"


def test_a_write_outlasts_a_reader_that_keeps_windows_from_replacing_the_file(monkeypatch):
    replace, refusals = os.replace, [PermissionError()]

    def as_on_windows(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr("kiln.engine.files._RETRIES_S", (0,))
    monkeypatch.setattr(os, "replace", as_on_windows)
    CACHE.write(A, b"graph")
    assert CACHE.read(A) == b"graph"


def test_quotes_and_words_for_nothing_are_no_part_of_a_variable(tmp_path, monkeypatch):
    for name, value in {"KILN_CACHE_DIR": f"'{tmp_path}'", "KILN_DUMP": "0", "KILN_DISABLE": "None"}.items():
        monkeypatch.setenv(name, value)
    assert (settings.cache_dir(), settings.dump_dir(), settings.disabled()) == (tmp_path, None, set())


def test_an_entry_does_not_pass_for_another(folder):
    CACHE.write(A, b"one")
    CACHE.write(B, b"two")
    file_of(folder, A).replace(file_of(folder, B))
    assert CACHE.read(B) is None


def test_other_passes_and_other_keys_miss_and_overwrite_nothing(folder, monkeypatch):
    CACHE.write(A, b"graph")
    for change in (
        lambda patch: patch.setattr(CACHE, "_fingerprint", "000000"),
        lambda patch: patch.setenv("KILN_KEY_FILE", str(folder.with_name("key"))),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert CACHE.read(A) is None and CACHE.names("a") == []
            CACHE.write(A, b"another")
        assert CACHE.read(A) == b"graph"


def test_the_least_recently_used_go_first_and_other_files_never(folder, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_GB", str(3500 / 2**30))
    for age, name in enumerate((A, B, C)):
        CACHE.write(name, bytes(1000))
        os.utime(file_of(folder, name), (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    CACHE.read(A)
    CACHE.write(D, bytes(1000))
    assert CACHE.names("") == [A, C, D]
    for number in range(40):
        CACHE.write(f"e{number:023}", b"")
        assert cache.size() <= 3500
    assert cache.clear() and os.listdir(folder) == ["notes.txt"]


def test_what_a_kill_in_mid_write_leaves_is_swept_up_later(folder):
    CACHE.write(A, b"graph")
    old, in_progress = folder / ".kiln-00000000000a.part", folder / ".kiln-00000000000b.part"
    old.touch(), in_progress.touch(), os.utime(old, (0, 0))
    CACHE.write(B, b"graph")
    assert in_progress.exists() and not old.exists() and CACHE.names("") == [A, B]


def test_files_that_only_look_like_entries_are_never_counted_or_deleted(folder, monkeypatch):
    CACHE.write(A, b"graph")
    names = ["2026-01-05.kiln", "face.kiln", ".abc.part", "f-1.kiln", f"{A}.kiln", "cafe-0123456789.kiln"]
    names += [".0123456789ab.part", f"{file_of(folder, A).name}.bak", f"my {file_of(folder, A).name}"]
    for name in names:
        (folder / name).write_text("mine")
        os.utime(folder / name, (0, 0))
    assert cache.size() == 32 + len("graph")
    monkeypatch.setenv("KILN_CACHE_GB", "1e-9")
    CACHE.write(B, b"graph")
    kiln.free_cache(disk=True)
    assert sorted(os.listdir(folder)) == sorted(names)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_reported_once_and_keeps_what_was_there(folder, monkeypatch, caplog):
    def on_a_full_disk(name, flags, mode):
        os.close(real_open(name, flags, mode))
        return real_open("/dev/full", os.O_WRONLY)

    real_open = os.open
    CACHE.write(A, b"graph")
    monkeypatch.setattr(os, "open", on_a_full_disk)
    CACHE.write(A, b"other")
    CACHE.write(B, b"other")
    assert CACHE.read(A) == b"graph" and len(os.listdir(folder)) == 1
    assert caplog.text.count("No space left") == 1


@pytest.mark.parametrize("name", ["CACHE_GB", "RESOLUTIONS", "COMPILE_TIMEOUT", "WORKER_IDLE", "WORKERS"])
def test_a_setting_is_a_number_above_zero(monkeypatch, name):
    for value in ("", ' "2" ', "0.5"):
        monkeypatch.setenv(f"KILN_{name}", value)
        settings.check()
    for value in ("many", "0", "-2", "inf", "nan", "1,5"):
        monkeypatch.setenv(f"KILN_{name}", value)
        with pytest.raises(KilnError, match=f"KILN_{name} is '{value}'"):
            settings.check()
