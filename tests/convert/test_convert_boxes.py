"""Object detection data, read back with TensorFlow."""

import json

import numpy as np
import pytest
from convert_support import fail, picture, succeed, tf_examples, tf_records

import shardserve
import shardserve_client as ss
from support import run_here, write_file

BOXES = {
    "a.jpg": [("cat", 3, 4, 30, 20), ("o'dog", 9, 8, 60, 40)],
    "b.png": [],
    "c.jpg": [("cat", 6, 2, 12, 12)],
}
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def table(root, boxes):
    rows = [(name, 60, 40, *box) for name in boxes for box in boxes[name] or [[""] * 5]]
    text = HEADER + "".join(",".join(map(str, row)) + "\n" for row in rows)
    return write_file(root / "labels.csv", text.encode()), root


def voc(root, boxes):
    corners = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    part = f"<part><name>head</name>{corners.format(1, 1, 2, 2)}</part>"
    for name, held in boxes.items():
        text = f"<annotation><filename>{name}</filename>"
        text += "<size><width>60</width><height>40</height></size>"
        for label, *box in held:
            text += f"<object>{part}<name>{label}</name>{corners.format(*box)}</object>"
        write_file(root / "Annotations" / f"{name[0]}.xml", f"{text}</annotation>".encode())
    return root / "Annotations", root / "JPEGImages"


def coco(root, boxes):
    ids = {"cat": 17, "o'dog": 3, "unseen": 90}
    document = {
        "images": [
            {"id": n, "file_name": f, "width": 60, "height": 40} for n, f in enumerate(boxes)
        ],
        "categories": [{"id": id, "name": name} for name, id in ids.items()],
        "annotations": [
            {"image_id": n, "category_id": ids[label], "bbox": [x, y, right - x, bottom - y]}
            for n, held in enumerate(boxes.values())
            for label, x, y, right, bottom in held
        ],
    }
    path = root / "annotations" / "instances_val2017.json"
    return write_file(path, json.dumps(document).encode()), root / "val2017"


def make(layout, root, boxes=BOXES):
    source, folder = layout(root / "in", boxes)
    for name in boxes:
        picture(folder / name, size=(40, 60))
    return ("convert", "boxes", source, "--overwrite", "--out", root / "out"), folder


@pytest.mark.parametrize(("layout", "cat", "dog"), [(table, 1, 2), (voc, 1, 2), (coco, 17, 3)])
def test_tensorflow_reads_the_boxes(tf, tmp_path, layout, cat, dog):
    command, folder = make(layout, tmp_path)
    succeed(*command), succeed(*command)
    types = {f"bbox/{side}": tf.float32 for side in ("xmin", "ymin", "xmax", "ymax")}
    types |= {"class/text": tf.string, "class/label": tf.int64}
    wanted = {f"image/object/{name}": tf.io.VarLenFeature(type) for name, type in types.items()}
    for record, boxes in zip(tf_records(tf, tmp_path / "out"), BOXES.values(), strict=True):
        parsed = tf.io.parse_single_example(record, wanted)
        *sides, texts, labels = (parsed[name].values.numpy() for name in wanted)
        pixels = np.transpose(sides) * [60, 40, 60, 40]
        np.testing.assert_allclose(pixels, np.reshape([b[1:] for b in boxes], (-1, 4)), atol=1e-4)
        assert list(texts) == [box[0].encode() for box in boxes]
        assert list(labels) == [cat if box[0] == "cat" else dog for box in boxes]
    empty = tf_examples(tf, tmp_path / "out")[1]
    assert empty["image/encoded"] == [(folder / "b.png").read_bytes()]
    assert [empty[f"image/{n}"] for n in ("format", "height", "width")] == [[b"png"], [40], [60]]
    assert f"id: {dog}\n  name: 'o\\'dog'" in (tmp_path / "out" / "label_map.pbtxt").read_text()

    dataset = shardserve.open(tmp_path / "out")
    assert dataset.class_names["image/object/class/label"][cat] == "cat"
    assert dataset[0]["image/object/class/text"].tolist() == ["cat", "o'dog"]
    specs = {"image": ss.Image(8, key="image/encoded"), "boxes": ss.Boxes("image")}
    assert sorted(next(dataset.batches(3, specs))["boxes"].lengths) == [0, 1, 2]


@pytest.mark.parametrize(
    ("layout", "box", "image"),
    [
        (table, "labels.csv, line 2", "labels.csv, line 3"),
        (voc, "a.xml, object 1", "b.xml"),
        (coco, "annotations[0]", "images[1]"),
    ],
)
def test_a_bad_box_or_image_names_its_place(tf, tmp_path, layout, box, image):
    command, folder = make(layout, tmp_path, {**BOXES, "a.jpg": [("cat", 3, 4, 61, 20)]})
    assert f"{box} (a.jpg): the image is 60 wide and 40 high; a box passes" in fail(*command)
    moved = folder / "b.png"
    moved.unlink()
    assert f"{image} (b.png): there is no such image" in succeed(*command, "--on-error", "skip")
    assert [e["image/filename"] for e in tf_examples(tf, tmp_path / "out")] == [[b"c.jpg"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a.jpg,40,60,cat,1,1,2,2", "not 40 wide and 60 high"),
        (HEADER + "a.jpg,99,40,cat,1,1,2,2\na.jpg,60,40,cat,1,1,2,2", "another size"),
        (HEADER + "a.jpg,NaN,40,cat,1,1,2,2", "line 2 (a.jpg): 'NaN' is not a number"),
        (HEADER + "a.jpg,60,40,cat,5,1,2,2", "inside out"),
        (HEADER + "a.jpg,60,40,cat,1,1,2,", "line 2 (a.jpg): '' is not a number"),
        (HEADER + "a.jpg,60,40,cat,0.1,0.1,0.5,0.5", "must be in pixels"),
        ("filename,class\na.jpg,cat", "no column 'xmin'"),
    ],
)
def test_a_bad_table_says_why(tmp_path, text, message):
    command, _ = make(table, tmp_path)
    command[2].write_text(text)
    assert message in fail(*command)


@pytest.mark.parametrize("layout", [table, coco])
def test_a_folder_with_one_file_of_boxes(tmp_path, layout):
    (*verb, source, _, _, out), _ = make(layout, tmp_path)
    succeed(*verb, tmp_path / "in", "--out", out)
    assert len(shardserve.open(out)) == 3
    write_file(source.with_name(f"test{source.suffix}"), source.read_bytes())
    assert "has 2 files that may hold boxes" in fail(*verb, tmp_path / "in", "--out", out / "2")


def test_classes_that_are_spelt_alike_and_a_size_left_out(tmp_path):
    command, _ = make(table, tmp_path)
    command[2].write_text(HEADER + "a.jpg,,40,cat,1,1,2,2\na.jpg,60,40,Cat,1,1,2,2")
    assert "'Cat' and 'cat' are spelt alike" in run_here(*command, check=True).stderr


def test_a_category_needs_a_name(tmp_path):
    command, _ = make(coco, tmp_path)
    command[2].write_text(command[2].read_text().replace('"cat"', "null"))
    assert "category 17 has no name" in fail(*command)


def test_numbered_classes_keep_their_ids(tmp_path):
    boxes = {"a.jpg": [("10", 1, 1, 2, 2), ("7.0", 1, 1, 2, 2)]}
    succeed(*make(table, tmp_path, boxes)[0])
    assert shardserve.open(tmp_path / "out")[0]["image/object/class/label"].tolist() == [10, 7]


def test_a_source_may_have_no_objects_at_all(tmp_path):
    succeed(*make(coco, tmp_path, {"a.jpg": []})[0])
    assert len(shardserve.open(tmp_path / "out")[0]["image/object/bbox/xmin"]) == 0


def test_root_classes_and_a_users_own_label_map(tf, tmp_path):
    command, folder = make(voc, tmp_path)
    command = *command, "--root", folder.rename(tmp_path / "elsewhere")
    succeed(*command, "--classes", "o'dog,bird,cat")
    assert tf_examples(tf, tmp_path / "out")[0]["image/object/class/label"] == [3, 1]
    assert "o'dog" in fail(*command, "--classes", "cat")
    (tmp_path / "out" / "label_map.pbtxt").write_text("item {}")
    assert "would be lost" in fail(*command)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a.jpg,60,40,cat,3,4,30,20",
        "class,xmin,ymin,xmax,ymax,filename\ncat,3,4,30,20,a.jpg",
        "a.jpg 3,4,30,20,0 1,1,2,2,1",
        "a.jpg cat 3 4 30 20",
        '"a.jpg";"cat";"train"',
        "a.jpg\tcat\ttrain",
        "a.jpg,1,\na.jpg,,1",
        "a.jpg -1 1",
    ],
)
def test_convert_images_refuses_a_table(tmp_path, text):
    picture(tmp_path / "a.jpg")
    source = write_file(tmp_path / "labels.csv", text.encode())
    said = fail("convert", "images", source, "--out", tmp_path / "out", "--on-error", "skip")
    assert "shardserve convert boxes" in said


@pytest.mark.parametrize(
    ("line", "flags", "label"),
    [
        ("a.jpg tench, Tinca tinca", [], "tench, Tinca tinca"),
        ("a.jpg\t\tBMW 3 Series 2012\t", [], "BMW 3 Series 2012"),
        ("a.jpg,cat,,", [], "cat"),
        ("a.jpg 737 200", ["--classes", "737 200"], "737 200"),
        ("a.jpg,cat,train", ["--no-labels"], None),
    ],
)
def test_convert_images_takes_one_label_of_several_words(tmp_path, line, flags, label):
    picture(tmp_path / "a.jpg")
    source = write_file(tmp_path / "labels.csv", line.encode())
    succeed("convert", "images", source, "--out", tmp_path / "out", *flags)
    assert shardserve.open(tmp_path / "out").class_names == ({"label": [label]} if label else {})
