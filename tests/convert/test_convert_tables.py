"""CSV, JSON and text, as people save them."""

import bz2
import csv
import gzip
import io
import json

import numpy as np
import pytest
from convert_support import fail, succeed, tf_examples

import shardserve
from shardserve.formats.compression import zstd

ROWS = [
    ["id", "name", "zip", "price", "big"],
    ["1", "Zoë, M", "01234", "12.5", "9007199254740993"],
    ["2", 'two\n"lines"', "90210", "", "-4"],
    ["3", "NA", "00501", "1234.25", "7"],
]
RECORDS = [
    {
        "id": [1],
        "name": ["Zoë, M".encode()],
        "zip": [b"01234"],
        "price": [12.5],
        "big": [2**53 + 1],
    },
    {"id": [2], "name": [b'two\n"lines"'], "zip": [b"90210"], "big": [-4]},
    {"id": [3], "name": [b"NA"], "zip": [b"00501"], "price": [1234.25], "big": [7]},
]


def table(rows=ROWS, delimiter=",", ending="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending, **options).writerows(rows)
    return text.getvalue()


@pytest.fixture
def source(tmp_path):
    def save(content):
        path = tmp_path / "source"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def converted(tf, tmp_path, source):
    def run(kind, content, *flags):
        run.said = succeed("convert", kind, source(content), "--out", tmp_path / "out", *flags)
        return tf_examples(tf, tmp_path / "out")

    return run


@pytest.fixture
def refusal(tmp_path, source):
    def run(kind, content, *flags):
        said = fail("convert", kind, source(content), "--out", tmp_path / "out", *flags)
        assert [path.name for path in tmp_path.iterdir()] == ["source"]
        return said

    return run


SAVED = {
    "plain": (table(), "utf-8, comma"),
    "bom": (table().encode("utf-8-sig"), "utf-8"),
    "crlf": (table(ending="\r\n"), "comma"),
    "cr": (table(ending="\r", quoting=csv.QUOTE_ALL), "comma"),
    "utf-16": (table(delimiter="\t").encode("utf-16"), "utf-16, tab"),
    "utf-16 unmarked": (table().encode("utf-16-be"), "utf-16-be"),
    "windows": (table().encode("cp1252"), "windows-1252"),
    "semicolons": (table(delimiter=";"), "semicolon"),
    "decimal commas": (table(delimiter=";").replace(".", ","), "decimal comma"),
    "thousands": (table(delimiter=";").replace(".", ",").replace("1234,", "1.234,"), "comma"),
    "quoted thousands": (table().replace("1234.25", '"1,234.25"'), "decimal point"),
    "sep line": ("sep=|\n" + table(delimiter="|"), "bar"),
    "blank rows": (table([[], ROWS[0], [""] * 5, *ROWS[1:], [], [" "]]), "a header"),
    "title": ("Sales, by shop\n\n" + table(), "2 lines of title"),
    "padded title": ("Sales,,,,\nMade,today,,,\n,,,,\n" + table(), "3 lines of title"),
    "trailing delimiter": (table([[*row, ""] for row in ROWS]), "comma"),
    "joined files": (table(ROWS[:2]) + "\ufeff" + table([ROWS[0], *ROWS[2:]]), "comma"),
    "markers": (table().replace(",,", ",N/A,"), "N/A means no value"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_same_records_however_it_was_saved(converted, name):
    content, detected = SAVED[name]
    assert converted("csv", content) == RECORDS
    assert detected in converted.said


def test_types_are_settled_by_the_whole_file(converted):
    lines = [f"{n},{n},{n},{n}" for n in range(9000)]
    records = converted("csv", "\n".join(["a,b,c,d", *lines, f"0.5,x,{2**64},1"]))
    assert records[1] == {"a": [1.0], "b": [b"1"], "c": [b"1"], "d": [1]}
    assert records[-1] == {"a": [0.5], "b": [b"x"], "c": [b"18446744073709551616"], "d": [1]}
    assert "line 9002 has 'x'" in converted.said


def test_fractions_that_float32_would_spoil_keep_their_bits(converted, tmp_path):
    converted("csv", "time,lat,ok\n1700000000.5,37.12345678,TRUE\n2,1,false\n")
    record = shardserve.open(tmp_path / "out")[0]
    assert record == {"time": 1700000000.5, "lat": np.float32(37.12345678), "ok": True}
    assert "rounds 37.12345678; --types lat=float64" in converted.said


@pytest.mark.parametrize(
    ("kind", "content"),
    [("csv", "n\n1.0\n9007199254740993.0"), ("jsonl", '{"n": 1.0}\n{"n": 9007199254740993.0}')],
)
def test_a_long_integer_stays_exact_with_a_point_after_it(converted, kind, content):
    assert converted(kind, content) == [{"n": [1]}, {"n": [2**53 + 1]}]


def test_a_single_column_may_hold_its_own_name(converted):
    assert converted("csv", "word\na\nword\n") == [{"word": [b"a"]}, {"word": [b"word"]}]


def test_flags_give_what_decode_csv_gives(tf, converted):
    lines = ["007|x|1.5|a", "|-||b", "3|?|?|c"]
    flags = "--columns n,s,f,no --delimiter | --missing ? --types n=int64,no=skip"
    records = converted("csv", "\n".join(lines), *flags.split(), "--defaults", "n=-1,s=none,f=0")
    n, s, f = tf.io.decode_csv(lines, [-1, "none", 0.0], "|", na_value="?", select_cols=[0, 1, 2])
    columns = zip(n.numpy(), s.numpy(), f.numpy(), strict=True)
    assert records == [{"n": [n], "s": [s], "f": [f]} for n, s, f in columns]


@pytest.mark.parametrize(
    ("content", "message", "flags", "first"),
    [
        ('a,b\n1,"1,234"\n', "line 2: '1,234'", "--decimal point", {"a": [1], "b": [1234]}),
        ("a;b\n1;1.500\n", "--decimal", "--decimal comma", {"a": [1], "b": [1500]}),
        ("a;b\n1;1,500\n", "--decimal", "--decimal comma", {"a": [1], "b": [1.5]}),
        ("1,x\n2,y\n", "--columns", "--no-header", {"column_1": [1], "column_2": [b"x"]}),
        ("a,2020\nx,1\n", "--header", "--header", {"a": [b"x"], "2020": [1]}),
        ("a,b;c\nx,y;z\n", "--delimiter", "--delimiter ;", {"a,b": [b"x,y"], "c": [b"z"]}),
        ("a,b\nx,1\nTotal,1\n", "line 3", "--skip-footer 1", {"a": [b"x"], "b": [1]}),
        ("a,b\nkg,m\n1,2\n3,4\n", "units", "--skip-rows 2 --columns a,b", {"a": [1], "b": [2]}),
        ("Sales\n\nshop\nx\n", "--skip-rows 2", "--skip-rows 2", {"shop": [b"x"]}),
        ("cost\n1,5\n2,25\n", "--delimiter", "--delimiter ;", {"cost": [1.5]}),
        ("a,a\n1,2\n", "--header --columns", "--header --columns a,b", {"a": [1], "b": [2]}),
        ('a,b\n"x"y,2\n', "--no-quotes", "--no-quotes", {"a": [b'"x"y'], "b": [2]}),
    ],
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(
    refusal, converted, content, message, flags, first
):
    assert message in refusal("csv", content)
    assert converted("csv", content, *flags.split())[0] == first


@pytest.mark.parametrize(
    ("kind", "content", "flags", "message"),
    [
        ("csv", "n,s\n1,a\n2\n3,c\n", "", "line 3: it has 1 cell"),
        ("csv", 'n,s\n1,"a\nb"\n2,b,c\n3,c\n', "", "line 4: it has 3 cells"),
        ("csv", "n,s\n1,a\n2.5,b\n3,c\n", "--types n=int64", "line 3: '2.5' in the column 'n'"),
        ("csv", b"n,s\n1,\xc3\xa9\n2,\xff\n3,c\n", "--encoding utf-8", "line 3: it is not utf-8"),
        ("csv", 'n,s\n1,a\n3,c\n4,"d\n5,e\n', "", "line 4 to line 5: a quote is not closed"),
        ("jsonl", '{"n": 1}\n{"n": \n{"n": 3}', "", "line 2: it is not JSON"),
        ("jsonl", '{"n": 1}\n\n7\n{"n": 3}', "", "line 3: it is not a JSON object"),
        ("jsonl", '{"n": 1}\n{"n": 2, "n": 2}\n{"n": 3}', "", "line 2: it has the key 'n' twice"),
        ("jsonl", '{"n": 1}\n{"a/b": 1, "a": {"b": 2}}\n{"n": 3}', "", "both be called 'a/b'"),
        ("jsonl", '[{"n": 1},\n{"n": "x"},\n{"n": 3}]', "--types n=int64", 'line 2: "x" in'),
    ],
)
def test_a_bad_row_stops_the_run_or_is_counted(refusal, converted, kind, content, flags, message):
    assert message in refusal(kind, content, *flags.split())
    records = converted(kind, content, *flags.split(), "--on-error", "skip")
    assert [record["n"] for record in records] == [[1], [3]]
    assert "and skipped 1." in converted.said


@pytest.mark.parametrize(
    ("kind", "content", "flags", "message"),
    [
        ("csv", "", "", "no records"),
        ("csv", "a,b\n", "", "no records"),
        ("csv", b"PK\x03\x04\0\0\0\0", "", "a ZIP archive"),
        ("csv", "name\nx\n", "--types nme=text", "Did you mean 'name'?"),
        ("csv", "a\n1\n", "--types a=decimal", "no type 'decimal'"),
        ("csv", "a\n1\n", "--encoding klingon", "no text encoding"),
        ("csv", "a\n1\n", "--split a=0.5,b=0.4", "add up to 1"),
        ("jsonl", '[{"a": 1},\n{"a": 2}', "--on-error skip", "line 2: the array needs"),
        ("jsonl", '[{"a": 1}]\n[]', "", "line 2: there is more"),
    ],
)
def test_what_cannot_be_converted_says_why(refusal, kind, content, flags, message):
    assert message in refusal(kind, content, *flags.split())


def test_files_follow_one_another_and_must_agree(tf, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "10.csv.gz").write_bytes(gzip.compress(b"b;a\nz;2,5\n"))
    (folder / "9.CSV").write_text("a,b\n1,y\n")
    succeed("convert", "csv", folder, "--out", tmp_path / "out")
    assert tf_examples(tf, tmp_path / "out") == [{"a": [1], "b": [b"y"]}, {"a": [2.5], "b": [b"z"]}]
    (folder / "11.csv").write_text("a,c\n1,y\n")
    assert "different columns" in fail("convert", "csv", folder, "--out", tmp_path / "other")


@pytest.mark.parametrize(
    ("suffix", "codec"), [(".gz", gzip), (".zst", zstd), (".ZSTD", zstd), (".bz2", bz2)]
)
def test_compressed_sources(tmp_path, suffix, codec):
    texts = [np.random.default_rng(n).bytes(3000).hex() for n in range(4)]
    data = b"".join(codec.compress(json.dumps({"text": t}).encode() + b"\n") for t in texts)
    (folder := tmp_path / "in").mkdir()
    (file := folder / f"web.jsonl{suffix}").write_bytes(data)
    for source in (folder, file):
        assert next(shardserve.open(source).batches(9, shuffle=False))["text"].tolist() == texts
    assert "web: 4 records" in succeed("schema", file)

    command = ("convert", "jsonl", folder, "--out", tmp_path / "out")
    for damaged in (data[:-20], b"not compressed at all"):
        file.write_bytes(damaged)
        assert f"Cannot read {file}" in fail(*command)
    file.unlink()
    (folder / "web.jsonl").write_bytes(data)
    assert "web.jsonl is compressed with" in fail(*command)


def test_days_whose_sidecars_disagree_name_the_columns(tmp_path):
    for day, table in enumerate(["site,price\nx,1\n", "site,price,ad\nx,,y\nz,2,y\n"]):
        (tmp_path / "day.csv").write_text(table)
        succeed("convert", "csv", tmp_path / "day.csv", "--out", tmp_path / "days" / f"day={day}")
    assert "sidecars disagree about 'ad', 'price', so" in succeed("schema", tmp_path / "days")


OBJECTS = [
    {"id": 2**53 + 1, "x": 1, "user": {"name": "é", "age": None}, "boxes": [[1, 2], [3, 4]]},
    {"id": 2, "x": 0.5, "tags": [{"k": "a"}, {"k": "b"}], "boxes": [], "odd": [1, None]},
]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, OBJECTS)),
        "\r\n\r\n".join(map(json.dumps, OBJECTS)).encode("utf-16"),
        json.dumps(OBJECTS).encode("utf-8-sig"),
        json.dumps(OBJECTS, indent=2, ensure_ascii=False).encode("cp1252"),
        "\n".join(json.dumps(value, indent=2) for value in OBJECTS),
    ],
)
def test_json(converted, tmp_path, content):
    assert converted("jsonl", content) == [
        {"id": [2**53 + 1], "x": [1.0], "user/name": ["é".encode()], "boxes": [1, 2, 3, 4]},
        {"id": [2], "x": [0.5], "tags/k": [b"a", b"b"], "boxes": [], "odd": [b"[1, null]"]},
    ]
    assert shardserve.open(tmp_path / "out")[0]["boxes"].tolist() == [[1, 2], [3, 4]]


def test_an_array_that_is_longer_than_the_readers_window(converted):
    objects = [{"n": n * 1001, "s": "é" * (n * n % 977)} for n in range(400)]
    objects.append({"n": 0, "s": "x" * 300_000})
    expected = [{"n": [value["n"]], "s": [value["s"].encode()]} for value in objects]
    assert converted("jsonl", json.dumps(objects)) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_keeps_blank_lines_and_spaces(converted, encoding):
    records = converted("text", "café\r\n\n a\x0cb \nlast".encode(encoding))
    assert [r["text"][0].decode() for r in records] == ["café", "", " a\x0cb ", "last"]


@pytest.mark.parametrize("labels", [["a,b", "c", "d,e,f"], ["a,b", "c,d"], ["c", "a\nb", "a, b"]])
@pytest.mark.parametrize(
    ("top", "flags"),
    [
        ("# Segments\n# id, start, labels\n", ""),
        ("# Segments\n# id, start, labels\n", "--skip-rows 2 --columns id,start,labels"),
        ("id,start,labels\n", ""),
        ("id, start, labels\n", "--header --columns a,b,c"),
        ("", "--no-header"),
    ],
)
def test_quoted_cells_after_a_comma_and_a_space(converted, top, flags, labels):
    rows = "".join(f'x, {n}, "{label}"\n' for n, label in enumerate(labels))
    records = converted("csv", top + rows, *flags.split())
    cells = [{value for (value,) in record.values()} for record in records]
    assert cells == [{b"x", n, label.encode()} for n, label in enumerate(labels)]


def test_a_stray_quote_after_a_space_joins_no_rows(converted):
    records = converted("csv", 'n,s\n1, "so\n2,it ends"\n')
    assert [record["s"] for record in records] == [[b' "so'], [b'it ends"']]
