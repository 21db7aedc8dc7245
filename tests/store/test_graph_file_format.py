"""The graph file: its format, its signature and its reader."""

import hashlib
import hmac
import json
import os
import random

import pytest

from kiln.engine.errors import GraphFileError
from kiln.engine.store import graph_file, signing
from kiln.engine.store.graph_file import Part

NAME = "0123456789abcdef01234567"
# Files with this manifest exist in the world. Never change it: add a test for a new version instead.
VERSION_1 = (
    '{"format": 1, "parts": {"model": {"model": "Flux", "architecture": "5507c258307767e77c17d94c", '
    '"machine": {"torch": "2.14.1", "system": "Linux", "device": "cpu x86_64 AVX512 (features 0a1b2c3d)"}, '
    '"graphs": {"0123456789abcdef01234567": "2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824"}}}}'
)
KEY = b"a key that two machines share"


@pytest.fixture
def file(tmp_path, monkeypatch):
    """A version 1 file, put together as the manual describes it and with none of Kiln's code."""
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbf" + KEY + b"\r\n")
    monkeypatch.setenv("KILN_KEY_FILE", str(tmp_path / "key"))
    signed = b"".join(len(part).to_bytes(8, "little") + part for part in (b"kiln.manifest", VERSION_1.encode()))
    metadata = {"kiln.manifest": VERSION_1, "kiln.signature": hmac.new(KEY, signed, hashlib.sha256).hexdigest()}
    header = json.dumps({"__metadata__": metadata, NAME: {"dtype": "U8", "shape": [5], "data_offsets": [0, 5]}})
    path = tmp_path / "graphs.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"hello")
    return path


def read(path):
    return {role: (part, graph_file.read_graphs(path, part)) for role, part in graph_file.read_parts(path).items()}


def test_a_version_1_file_opens(file):
    ((part, graphs),) = read(file).values()
    assert (part.model, part.architecture, part.machine["torch"]) == ("Flux", "5507c258307767e77c17d94c", "2.14.1")
    assert graphs == {NAME: b"hello"}


def test_later_releases_may_add_fields_and_a_later_format_asks_for_an_update():
    extended = VERSION_1.replace('"format": 1', '"format": 1, "more": []').replace('"model": "F', '"x": 1, "model": "F')
    assert graph_file.parse_manifest(extended) == graph_file.parse_manifest(VERSION_1)
    with pytest.raises(GraphFileError, match="format 2.*Update Kiln"):
        graph_file.parse_manifest('{"format": 2}')


def junk(rng, depth=0):
    plain = [None, True, 0, 1, 1.0, -1, 10**30, float("nan"), "", "é\0", "../x", NAME, NAME + "\n", [], {}]
    if depth > 2 or rng.random() < 0.6:
        return rng.choice(plain)
    items = {rng.choice(["format", "parts", "graphs", NAME, "../x"]): junk(rng, depth + 1) for _ in range(3)}
    return items if rng.random() < 0.7 else list(items.values())


def mutated(value, rng):
    if not isinstance(value, dict) or not value or rng.random() < 0.15:
        return junk(rng)
    key, roll = rng.choice(list(value)), rng.random()
    rest = {name: item for name, item in value.items() if name != key}
    return (
        rest if roll < 0.1 else rest | ({str(junk(rng)): value[key]} if roll < 0.2 else {key: mutated(value[key], rng)})
    )


def test_any_manifest_is_read_as_well_formed_or_refused():
    rng, accepted = random.Random(0), 0
    texts = [json.dumps(mutated(json.loads(VERSION_1), rng)) for _ in range(3000)]
    texts += [VERSION_1[:cut] for cut in range(len(VERSION_1))] + ["[" * 10**5, '{"format": ' + "9" * 10**4 + "}"]
    for text in texts:
        try:
            parts = graph_file.parse_manifest(text)
        except GraphFileError:
            continue
        accepted += 1
        for part in parts.values():
            assert all(type(text) is str for text in (part.model, part.architecture, *part.machine.values()))
            assert all(name.replace("-", "").isalnum() and type(sha) is str for name, sha in part.graphs.items())
    assert 0 < accepted < len(texts) / 2


def test_no_damage_to_a_file_changes_what_is_read(file):
    rng, whole, expected = random.Random(0), file.read_bytes(), read(file)
    damaged = [whole[:cut] for cut in range(0, len(whole), 7)] + [bytes(len(whole))]
    damaged += [whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :] for at in range(len(whole))]
    for content in damaged:
        file.write_bytes(content)
        try:
            assert read(file) == expected
        except GraphFileError:
            pass


def test_the_signature_is_checked_before_the_manifest_is_parsed(file, monkeypatch):
    monkeypatch.setenv("KILN_KEY_FILE", str(file.with_name("another key")))
    monkeypatch.setattr(graph_file, "parse_manifest", pytest.fail)
    with pytest.raises(GraphFileError, match="another key"):
        read(file)


def test_a_failed_save_leaves_the_earlier_file_whole(file, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    earlier = file.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(GraphFileError, match="No space left"):
        graph_file.write(file, {"model": Part("Wan", "0", {}, {NAME: "0"})}, {NAME: b"other"})
    assert file.read_bytes() == earlier and sorted(os.listdir(file.parent)) == [file.name, "key"]


def test_the_key_is_made_on_first_use_for_its_owner_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_KEY_FILE", str(tmp_path / "new" / "key"))
    assert signing.is_signed(signing.sign(b"a", b"bc"), b"a", b"bc")
    assert not signing.is_signed(signing.sign(b"a", b"bc"), b"ab", b"c")
    assert os.name == "nt" or (tmp_path / "new" / "key").stat().st_mode & 0o777 == 0o600


def test_an_empty_key_signs_nothing(file, monkeypatch):
    file.with_name("empty").touch()
    monkeypatch.setenv("KILN_KEY_FILE", str(file.with_name("empty")))
    with pytest.raises(GraphFileError, match="shorter than"):
        read(file)
