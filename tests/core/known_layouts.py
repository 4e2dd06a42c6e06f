"""File names in the style of well-known datasets and export tools, and the datasets they make.

A layout maps each dataset's name, for a folder `d`, to its files. `x@2` stands for a set of two
files, and `a{0,1}` for `a0` and `a1`. `name < former` says that release 686d87b gave the
same files another name, and `name < ?` that it did not have them as one dataset.
"""

import re
from itertools import product

LAYOUTS = {
    "YouTube-8M": {
        "d.train < ?": "train{07,Bx,_k,a0,ab,ed,in,-Z}.tfrecord",
        "d.validate < ?": "validate{07,Bx,_k,a0,ab}.tfrecord",
        "d.test < ?": "test{07,Bx,_k,a0,er}.tfrecord",
    },
    "YouTube-8M, a small sample": {
        "d.train < ?": "traina0.tfrecord",
        "d.validate < ?": "validateb1.tfrecord",
    },
    "YouTube-8M, one split": {"d.train < ?": "train{00,Ab,a0,zz}.tfrecord"},
    "YouTube-8M, a folder for each split": {
        "d.train < ?": "train/train{00,Ab,a0}.tfrecord",
        "d.validate": "validate/validate{00,Ab,a0}.tfrecord",
    },
    "YouTube-8M, with numbers": {
        "d.train": "train{0093,0111}.tfrecord",
        "d.validate < d": "validate{0093,0111}.tfrecord",
    },
    "AudioSet": {
        "d.bal_train < ?": "bal_train/{--,-0,0a,Zk,_0,__,_q,te,tr,va}.tfrecord",
        "d.eval < ?": "eval/{00,_A,te}.tfrecord",
    },
    "ImageNet": {"d.train": "train@3", "d.validation": "validation@2"},
    "TF-Slim's flowers": {
        "d.train": "flowers_train_0000{0,1}-of-00002.tfrecord",
        "d.validation": "flowers_validation_00000-of-00001.tfrecord",
    },
    "COCO": {
        "d.train": "coco_train.record@2",
        "d.val": "coco_val.record@1",
        "d.testdev < d": "coco_testdev.record@2",
    },
    "COCO, by year": {
        "d.train2014 < d.2014.train": "train2014@2.tfrecord",
        "d.train2017 < d.2017.train": "train2017@2.tfrecord",
        "d.minival": "minival@1.tfrecord",
        "d.test-dev2017 < d.test-2017.dev": "test-dev2017@1.tfrecord",
    },
    "Pascal VOC": {
        "d.trainval < d": "voc_2007_trainval_00{0,1,2}.tfrecord",
        "d.test": "voc_2007_test_000.tfrecord",
    },
    "DeepLab": {
        "d.train": "train@2.tfrecord",
        "d.train_aug < d.aug.train": "train_aug@2.tfrecord",
        "d.trainval": "trainval@2.tfrecord",
        "d.val": "val@1.tfrecord",
    },
    "Oxford pets": {"d.train": "pet_faces_train.record@2", "d.val": "pet_faces_val.record@2"},
    "Waymo motion": {
        "d.training < d.training_tfexample": "training_tfexample.tfrecord@2",
        "d.testing < d.testing_tfexample": "testing_tfexample.tfrecord@1",
        "d.validation < d.tfexample.validation": "validation_tfexample.tfrecord@1",
    },
    "Waymo motion, in folders": {
        "d.training": "training/training_tfexample.tfrecord@2",
        "d.validation_interactive": "validation_interactive/validation_interactive.tfrecord@1",
    },
    "Waymo perception": {
        "d": "segment-{1005081002024129653_5313_150,967082162553397800_5102_900}_labels.tfrecord"
    },
    "NSynth": {f"d.{split}": f"nsynth-{split}.tfrecord" for split in ("train", "valid", "test")},
    "MAESTRO": {
        "d.train": "maestro-v1.0.0_train.tfrecord@2",
        "d.test": "maestro-v1.0.0_test.tfrecord@1",
    },
    "SVHN": {
        "d.train": "svhn-train.tfrecord",
        "d.test": "svhn-test.tfrecord",
        "d.extra < d": "svhn-extra.tfrecord",
    },
    "STL-10": {
        "d.train": "stl10-train.tfrecord@1",
        "d.unlabelled < d": "stl10-unlabelled.tfrecord@4",
    },
    "MNIST": {"d.train": "train-images.tfrecord", "d.t10k < d": "t10k-images.tfrecord"},
    "CIFAR-10": {f"d.{split}": f"{split}.tfrecords" for split in ("train", "validation", "eval")},
    "Market-1501": {
        "d.train": "market_train.tfrecord",
        "d.query < ?": "market_query.tfrecord",
        "d.gallery < ?": "market_gallery.tfrecord",
    },
    "TAPE's Pfam": {
        "d.train": "pfam31_train_0000{0,1}.tfrecord",
        "d.valid": "pfam31_valid.tfrecord",
        "d.holdout < d": "pfam31_holdout.tfrecord",
    },
    "CFQ": {"d.train < ?": "train.tfrecord", "d.holdout < ?": "train_holdout.tfrecord"},
    "Criteo for DeepFM": {f"d.{split} < ?": f"{split}.tfrecords" for split in ("tr", "va", "te")},
    "BERT's fine-tuning": {
        "d.train": "train.tf_record",
        "d.eval": "eval.tf_record",
        "d.predict < d": "predict.tf_record",
    },
    "ELECTRA": {"d": "pretrain_data.tfrecord-{0,1}-of-2"},
    "Tensor2Tensor": {
        "d.train": "translate_ende_wmt32k-train@3",
        "d.dev": "translate_ende_wmt32k-dev@1",
    },
    "Tensor2Tensor, two problems": {
        "d.lm1b.train": "lm1b-train@1",
        "d.lm1b.dev": "lm1b-dev@1",
        "d.ptb.train": "ptb-train@1",
    },
    "C4": {"d.train": "c4-train.tfrecord@2", "d.validation": "c4-validation.tfrecord@1"},
    "Natural Questions": {"d.train": "nq-train.tfrecords@1"},
    "DeepVariant": {
        "d.training < d.training_set.with_label": "training_set.with_label.tfrecord@2.gz",
        "d.validation < d.set.with_label.validation": "validation_set.with_label.tfrecord@2.gz",
        "d.testing < d.testing_set.with_label": "testing_set.with_label.tfrecord@2.gz",
    },
    "DeepVariant's calls": {
        "d.make_examples": "make_examples.tfrecord@2.gz",
        "d.gvcf": "gvcf.tfrecord@2.gz",
    },
    "Enformer": {f"d.{split}": f"{split}-{{0,1}}-{{0,1}}.tfr" for split in ("train", "valid")},
    "MeshGraphNets": {f"d.{split}": f"{split}.tfrecord" for split in ("train", "valid", "test")},
    "GQN": {"d.train": "train/00{1,2}-of-002.tfrecord", "d.test": "test/1-of-1.tfrecord"},
    "BAIR pushing": {"d.train": "train/traj_{0_to_255,256_to_511}.tfrecords"},
    "Robot pushing": {
        "d.push_testnovel": "push_testnovel/push_testnovel.tfrecord@1",
        "d.push_train": "push_train/push_train.tfrecord@2",
    },
    "RL Unplugged": {"d.run_1": "run_1@2", "d.run_2": "run_2@2"},
    "Quick, Draw!": {"d.training < d": "training.tfrecord@2", "d.eval": "eval.tfrecord@2"},
    "Kaggle's melanoma": {
        "d.train": "train{00-2071,01-2071,15-2061}.tfrec",
        "d.test": "test{00-687,15-677}.tfrec",
    },
    "Kaggle's cassava": {"d.train": "ld_train{00-1338,15-1327}.tfrec"},
    "Kaggle's flowers": {"d.train": "train/{00,01}-192x192-798.tfrec"},
    "Kaggle's Monet": {"d.monet_tfrec": "monet_tfrec/monet0{0,4,8}-60.tfrec"},
    "Roboflow": {f"d.{split}": f"{split}/cells.tfrecord" for split in ("train", "valid", "test")},
    "CVAT": {"d": "default.tfrecord"},
    "VoTT": {"d": "{IMG_01,IMG_02,beach,street}.tfrecord"},
    "FiftyOne": {"d": "tf.records@2"},
    "TFX": {f"d.Split-{s}": f"Split-{s}/data_tfrecord@2.gz" for s in ("train", "eval")},
    "Earth Engine": {
        "d.training < d": "training_patches_g{0,1,2}.tfrecord.gz",
        "d.eval": "eval_patches_g0.tfrecord.gz",
    },
    "Earth Engine's demo": {
        "d.training < ?": "Training_demo.tfrecord.gz",
        "d.testing < ?": "Testing_demo.tfrecord.gz",
    },
    "Spark": {"d": "part-0000{0,1}-{0a1b2c3d-17,9f8e7d6c-42}-c000.tfrecord"},
    "Spark, compressed": {"d": "part-r-0000{0.snappy,1.lz4,2.bz2,3.zst,4.zstd,5.deflate}"},
    "Ray Data": {"d": "3f2a9c0e_00000{0,1}_000000.tfrecords"},
    "Beam, with the split last": {"d.train": "out@2.train", "d.test": "out@1.test"},
    "Beam, partly compressed": {"d": "x-00000-of-00002.tfrecord.zst x-00001-of-00002.tfrecord"},
    "camel case": {"d.train < ?": "myTrainData{0,1}", "d.test < ?": "myTestData0"},
    "no separators": {"d.train < ?": "mnisttrain.tfrecord", "d.test < ?": "mnisttest.tfrecord"},
    "sets": {"d.train < ?": "trainset.tfrecord", "d.val < ?": "valset.tfrecord"},
    "a held-out set alone": {"d.holdout < d": "holdout@2"},
    "an unknown held-out set": {"d.train": "train@2", "d.unseen < d": "unseen@1"},
    "a set that only lacks the word": {"d.train": "x-train@2", "d.x < d": "x@1"},
    "a split's word in every name": {
        "d.train < ?": "train-dev.tfrecord",
        "d.test < ?": "test-dev.tfrecord",
    },
    "a split's word in the dataset's name": {
        "d.train": "test_bench_train.tfrecord",
        "d.val": "test_bench_val.tfrecord",
    },
    "words that hold a split's": {"d": "{contest,latest,device1,device2,value,valve,retrain}"},
    "a word that is no id": {"d.train": "train_000{0,1,2,3}", "d.trainsmall < d": "trainsmall"},
    "hexadecimal ids": {"d.train < ?": "train{03fa9c,a91e07,f00d42}.tfrecord"},
    "sets out of distribution": {
        "d.train": "train@1",
        "d.valid": "valid@1",
        "d.valid_ood < d.ood.valid": "valid_ood@1",
    },
    "a new name that a folder has": {
        "d.train": "train@1",
        "d.holdout.files < d": "holdout@1",
        "d.holdout": "holdout/a.tfrecord",
    },
}

DOUBTFUL = {
    "Quick, Draw!, a file for each class": (
        "only train.tfrecord has a split",
        {"d": "{bus,car,cat,dog,tree}.tfrecord", "d.train": "train.tfrecord"},
    ),
    "Kinetics, a file for each class": (
        "only weight_training.tfrecord has a split",
        {"d": "{archery,bowling,dancing,juggling,surfing,weight_training}.tfrecord"},
    ),
    "a stray among numbered files": (
        "only clip_3_test.tfrecord has a split",
        {"d": "clip_{0,1,2,4}.tfrecord", "d.test": "clip_3_test.tfrecord"},
    ),
    "CycleGAN": (
        "A.tfrecord and .*B.tfrecord look like different sets",
        {"d.train < ?": "train{A,B}.tfrecord", "d.test < ?": "test{A,B}.tfrecord"},
    ),
    "a subset beside its split": (
        "train.tfrecord and train_small.tfrecord look like different sets",
        {"d.train": "train.tfrecord train_small.tfrecord"},
    ),
    "two datasets in one folder": (
        "cifar_.* and mnist_.* look like different sets",
        {"d.train": "{cifar,mnist}_train.tfrecord", "d.test": "{cifar,mnist}_test.tfrecord"},
    ),
    "cross-validation": (
        "fold0_.* and fold1_.* look like different sets",
        {"d.train": "fold{0,1}_train.tfrecord", "d.val": "fold{0,1}_val.tfrecord"},
    ),
    "stated sizes": ("different resolutions", {"d": "00-{192x192,512x512}-798.tfrec"}),
}


def expand(files):
    for pattern in files.split():
        if match := re.fullmatch(r"(.*)@(\d+)(.*)", pattern):
            total = int(match[2])
            yield from (f"{match[1]}-{n:05}-of-{total:05}{match[3]}" for n in range(total))
        else:
            pieces = [piece.split(",") for piece in re.split(r"[{}]", pattern)]
            yield from map("".join, product(*pieces))
