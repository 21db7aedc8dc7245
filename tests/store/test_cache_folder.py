"""The automatic cache as a store of bytes. Whatever is wrong with it reads as a miss."""

import os

import pytest

from kiln.engine import settings
from kiln.engine.errors import KilnError
from kiln.engine.store import cache

CACHE = cache.Cache("abcdef")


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
    CACHE.write("aa", b"graph")
    file_of(folder, "aa").write_bytes(damage(file_of(folder, "aa").read_bytes()))
    assert CACHE.read("aa") is None
    CACHE.write("aa", b"graph")
    assert CACHE.read("aa") == b"graph"


def test_an_entry_does_not_pass_for_another(folder):
    CACHE.write("aa", b"one")
    CACHE.write("bb", b"two")
    file_of(folder, "aa").replace(file_of(folder, "bb"))
    assert CACHE.read("bb") is None


def test_other_passes_and_other_keys_miss_and_overwrite_nothing(folder, monkeypatch):
    CACHE.write("aa", b"graph")
    for change in (
        lambda patch: patch.setattr(CACHE, "_fingerprint", "000000"),
        lambda patch: patch.setenv("KILN_KEY_FILE", str(folder.with_name("key"))),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert CACHE.read("aa") is None and CACHE.names("a") == []
            CACHE.write("aa", b"another")
        assert CACHE.read("aa") == b"graph"


def test_the_least_recently_used_go_first_and_other_files_never(folder, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_GB", str(3500 / 2**30))
    for age, name in enumerate(("aa", "bb", "cc")):
        CACHE.write(name, bytes(1000))
        os.utime(file_of(folder, name), (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    CACHE.read("aa")
    CACHE.write("dd", bytes(1000))
    assert CACHE.names("") == ["aa", "cc", "dd"]
    for number in range(40):
        CACHE.write(f"e{number}", b"")
        assert cache.size() <= 3500
    assert cache.clear() and os.listdir(folder) == ["notes.txt"]


def test_what_a_kill_in_mid_write_leaves_is_swept_up_later(folder):
    CACHE.write("aa", b"graph")
    old, in_progress = folder / ".0a.part", folder / ".0b.part"
    old.touch(), in_progress.touch(), os.utime(old, (0, 0))
    CACHE.write("bb", b"graph")
    assert in_progress.exists() and not old.exists() and CACHE.names("") == ["aa", "bb"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_reported_once_and_keeps_what_was_there(folder, monkeypatch, caplog):
    def on_a_full_disk(name, flags, mode):
        os.close(real_open(name, flags, mode))
        return real_open("/dev/full", os.O_WRONLY)

    real_open = os.open
    CACHE.write("aa", b"graph")
    monkeypatch.setattr(os, "open", on_a_full_disk)
    CACHE.write("aa", b"other")
    CACHE.write("bb", b"other")
    assert CACHE.read("aa") == b"graph" and len(os.listdir(folder)) == 1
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
