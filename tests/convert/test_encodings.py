"""Text encodings, of sources and of the config file."""

import pytest
from convert_support import fail, succeed

import shardserve
from support import write_file

MIB = 1 << 20


@pytest.fixture
def convert(tmp_path):
    def run(data, *flags, expect=succeed):
        source = write_file(tmp_path / "lines.txt", data)
        return expect("convert", "text", source, "--overwrite", "--out", tmp_path / "out", *flags)

    run.lines = lambda: [record["text"] for record in shardserve.open(tmp_path / "out")]
    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_unicode_is_no_guess(convert, encoding):
    for text in ("é", "ab", "id,name\n1,€\n22,x", "£5\n°C", "日本語", "😀", "charset=cp1252 é"):
        assert "Warning" not in convert(text.encode(encoding))
        assert convert.lines() == text.split("\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_anything_else_is_a_guess(convert, encoding):
    for text in ("café", "id,name\n1,Zoë\n2,£5"):
        assert "a guess. If letters come out wrong, name" in convert(text.encode(encoding))
        assert convert.lines() == text.split("\n")


def test_a_named_encoding_is_no_guess(convert):
    data = "id,city\n1,Łódź\n2,Gdańsk\n".encode("cp1250")
    assert "--encoding" in convert(data)
    assert "Warning" not in convert(data, "--encoding", "cp1250")
    assert convert.lines()[1] == "1,Łódź"
    assert "--encoding" in convert(b"\x81\x8d\x90", expect=fail)


@pytest.mark.parametrize(
    ("encoding", "letters"),
    [*(("utf-8", MIB + n) for n in (-3, -2, -1, 9)), ("utf-16", MIB // 2 - 2)],
)
def test_a_character_may_come_late_or_across_the_samples_end(convert, encoding, letters):
    text = "a" * letters + "😀"
    assert "Warning" not in convert(text.encode(encoding))
    assert convert.lines() == [text]


def test_late_bytes_that_do_not_decode_name_the_flag(convert):
    said = convert(b"a" * MIB + "\ncafé".encode("cp1252"), expect=fail)
    assert "line 2: it is not utf-8 text (--encoding" in said


def test_a_cached_copy_repeats_the_warning(tmp_path):
    source = write_file(tmp_path / "t.csv", "id,city\n1,Besançon\n".encode("cp1252"))
    first, second = succeed("count", source), succeed("count", source)
    assert ("Converting" in first, "Converting" in second) == (True, False)
    assert first.count("--encoding") == second.count("--encoding") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_config_file(tmp_path, encoding):
    write_file(tmp_path / "é€.csv", b"n\n1\n")
    config = write_file(tmp_path / "c.toml", 'paths=["é€.csv"]'.encode(encoding))
    if encoding == "cp1252":
        assert "save it as UTF-8" in fail("ls", "--config", config)
    else:
        assert "é€" in succeed("ls", "--config", config)


def test_a_corrupt_byte_does_not_change_the_rest_of_the_file(convert):
    marked = "id\nZoë\n".encode("utf-8-sig") + b"caf\xe9"
    assert "line 3: it is not utf-8 text (--encoding" in convert(marked, expect=fail)
    assert "--encoding" in convert("1,Zoë café\n".encode() * 50 + b"caf\xe9", expect=fail)


def test_cyrillic_is_not_taken_for_western(convert):
    assert "--encoding" in convert("Привет мир\nМосква столица\n".encode("cp1251"), expect=fail)  # noqa: RUF001


def test_open_warns_of_a_guess(tmp_path):
    source = write_file(tmp_path / "t.csv", "id,city\n1,Besançon\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="a guess"):
        assert shardserve.open(source)[0]["city"] == "Besançon"
