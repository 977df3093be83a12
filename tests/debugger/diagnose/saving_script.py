"""A training script that saves in every way we know, over the user's files and beside them, and reads it all back."""

import bz2
import gzip
import logging
import lzma
import mmap
import os
import shelve
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from tokenizers import Tokenizer, models
from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast, Trainer, TrainingArguments

NEW = b"new"
WAYS = []
network = torch.nn.Linear(4, 1)
rows = torch.randn(8, 4)


def way(function):
    WAYS.append(function)
    return function


def is_new(path):
    return Path(path).read_bytes() == NEW


@way
def trainer_with_a_fast_tokenizer():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])), pad_token="a")
    config = BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    data = [{"input_ids": [index % 8] * 4, "labels": index % 2} for index in range(16)]
    settings = TrainingArguments("out", max_steps=4, save_steps=2, save_total_limit=1, report_to=[], use_cpu=True)
    Trainer(BertForSequenceClassification(config), settings, train_dataset=data, processing_class=tokenizer).train()
    BertForSequenceClassification.from_pretrained("out/checkpoint-4")
    return PreTrainedTokenizerFast.from_pretrained("out/checkpoint-4").pad_token == "a"


@way
def torch_save():
    torch.save(rows, "model.pt")
    return torch.load("model.pt", mmap=True).equal(rows)


@way
def torchscript():
    torch.jit.script(network).save("model.ts")
    return torch.jit.load("model.ts")(rows).equal(network(rows))


@way
def torch_export():
    torch.export.save(torch.export.export(network, (rows,)), "model.pt2")
    return zipfile.is_zipfile("model.pt2")


@way
def safetensors_file():
    safetensors.torch.save_file({"rows": rows}, "model.safetensors")
    return safetensors.torch.load_file("model.safetensors")["rows"].equal(rows)


@way
def its_own_link_to_a_file():
    os.remove("latest")
    os.symlink("best", "latest")
    Path("latest").write_bytes(NEW)
    return is_new("best")


@way
def its_own_link_to_a_folder():
    os.symlink("runs/v1", "current")
    torch.save(rows, "current/model.pt")
    os.remove("current/old.pt")
    return os.listdir("runs/v1") == ["model.pt"]


@way
def the_users_absolute_link():
    torch.save(rows, "absolute")
    return torch.load("linked").equal(rows)


@way
def hard_link():
    os.link("original", "twin")
    Path("twin").write_bytes(NEW)
    return is_new("original")


@way
def backup_and_overwrite():
    os.rename("weights", "weights.bak")
    torch.save(rows, "weights")
    return Path("weights.bak").read_text() == "precious"


@way
def replace_from_the_temporary_folder():
    with tempfile.NamedTemporaryFile(delete=False) as file:
        file.write(NEW)
    os.replace(file.name, "replaced")
    return is_new("replaced")


@way
def rename_a_folder():
    Path("logs").rename("logs.old")
    os.mkdir("logs")
    return (os.listdir("logs"), os.listdir("logs.old")) == ([], ["first"])


@way
def remove_a_tree():
    shutil.rmtree("stale")
    os.mkdir("stale")
    return os.listdir("stale") == []


@way
def compressed():
    for module in (bz2, gzip, lzma):
        with module.open("packed", "wb") as file:
            file.write(NEW)
    return lzma.decompress(Path("packed").read_bytes()) == NEW


@way
def archive():
    with tarfile.open("archive", "w") as file:
        file.add("runs")
    return tarfile.is_tarfile("archive")


@way
def parquet_in_a_new_folder():
    os.makedirs("tables/new")
    pd.DataFrame({"loss": [1]}).to_parquet("tables/new/metrics.parquet")
    return pd.read_parquet("tables/new/metrics.parquet")["loss"].tolist() == [1]


@way
def sqlite_in_a_new_folder():
    os.mkdir("database")
    with sqlite3.connect("database/runs.db") as database:
        database.executescript("pragma journal_mode=wal; create table runs(loss); insert into runs values (1)")
    return sqlite3.connect("database/runs.db").execute("select loss from runs").fetchall() == [(1,)]


@way
def shelf():
    with shelve.open("shelf") as kept:
        kept["loss"] = 1
    with shelve.open("shelf") as kept:
        return kept["loss"] == 1


@way
def numpy_file():
    np.save("array.npy", np.arange(3))
    return np.load("array.npy").tolist() == [0, 1, 2]


@way
def memory_map():
    with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:3] = NEW
    return Path("mapped").read_bytes() == b"newcious"


@way
def appended_log():
    logging.FileHandler("train.log").emit(logging.makeLogRecord({"msg": "!"}))
    return Path("train.log").read_text() == "precious!\n"


@way
def truncate_and_change_mode():
    os.truncate("cut", 3)
    os.chmod("cut", 0o400)
    return Path("cut").read_text() == "pre"


@way
def shell_commands():
    subprocess.run("rm removed && printf new > redirected && mv moved elsewhere", shell=True, check=True)
    return is_new("redirected") and not os.path.exists("removed") and os.listdir("elsewhere") == ["file"]


class Caching(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        torch.save(rows, f"cache/{index}")
        return rows


@way
def data_loader_workers():
    batches = list(torch.utils.data.DataLoader(Caching(), num_workers=2, multiprocessing_context="fork"))
    return torch.load("cache/0").equal(batches[0][0])


@way
def chdir_and_up():
    os.mkdir("deeper")
    os.chdir("deeper")
    torch.save(rows, "../above")
    os.chdir("..")
    return torch.load("above").equal(rows)


@way
def beside_the_project():
    torch.save(rows, "../new.pt")
    return torch.load("../new.pt").equal(rows)


@way
def beside_the_script():
    torch.save(rows, Path(__file__).resolve().parent / "beside")
    return torch.load("beside").equal(rows)


for save in WAYS:
    assert save(), save.__name__
print(f"saved in {len(WAYS)} ways as user {os.getuid()}")
