"""Finding GGUF files, and refusing those that cannot run."""

import os
import shutil
import struct

import huggingface_hub
import numpy as np
import pytest

from support.checkpoints import write_checkpoint
from support.gguf_files import write_gguf
from xllm.checkpoint.gguf import header
from xllm.checkpoint.gguf.naming import tagged_files
from xllm.errors import CheckpointError
from xllm.models.checkpoint import Checkpoint

LISTING = [
    "README.md",
    "mmproj-F16.gguf",
    "M-F16.gguf",
    "M-BF16.gguf",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "Q8_0/M-Q8_0-00001-of-00002.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf",
    "M-1B-Q2_K.gguf",
    "M-14B-Q2_K.gguf",
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gguf") / "source")


@pytest.fixture
def path(source, tmp_path):
    return write_gguf(source, tmp_path / "model.gguf")


@pytest.fixture
def parts(source, tmp_path):
    write_gguf(source, tmp_path / "M-Q8_0.gguf", split_max_tensors=12)
    return sorted(tmp_path.glob("*.gguf"))


def test_any_part_opens_a_split_model(path, parts):
    whole = Checkpoint(str(path)).tensor_files.digest()

    assert Checkpoint(str(parts[0])).tensor_files.digest() == whole
    assert Checkpoint(str(parts[1])).tensor_files.digest() == whole


def test_a_missing_or_renamed_part_is_refused(parts, tmp_path):
    renamed = parts[0].rename(tmp_path / "first.gguf")

    with pytest.raises(CheckpointError, match="lacks M-Q8_0-00001-of-00002"):
        Checkpoint(str(parts[1]))
    with pytest.raises(CheckpointError, match="21 tensors, but 12 were found"):
        Checkpoint(str(renamed))


def test_a_file_needs_no_suffix(path):
    """Ollama's blobs have none."""
    assert Checkpoint(str(path.rename(path.with_name("sha256-0f")))).kind == "llm"


@pytest.mark.parametrize("length", [4, 30, 3000, -100])
def test_a_truncated_file_is_refused(path, length):
    Checkpoint(str(path))
    path.write_bytes(path.read_bytes()[:length])

    with pytest.raises(CheckpointError, match="damaged or incomplete: it ends early"):
        Checkpoint(str(path))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "not a GGUF file"),
        (b"<html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "lacks general.architecture"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 0, 2**60), "ends early"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, content, problem):
    (tmp_path / "x.gguf").write_bytes(content)

    with pytest.raises(CheckpointError, match=problem):
        Checkpoint(str(tmp_path / "x.gguf"))


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda out: out.add_string("general.architecture", "rwkv7"), "architecture 'rwkv7'"),
        (lambda out: out.add_type("adapter"), "type 'adapter', and not a model"),
        (lambda out: out.kv_data[0].pop("llama.block_count"), "lacks llama.block_count"),
        (lambda out: out.add_head_count([6, 3]), "metadata of model.gguf is invalid"),
        (lambda out: out.add_tensor("v.patch.weight", np.zeros(2, "f")), "tensor v.patch.weight"),
    ],
)
def test_a_model_that_cannot_run_is_refused(source, tmp_path, edit, problem):
    path = write_gguf(source, tmp_path / "model.gguf", edit=edit)

    with pytest.raises(CheckpointError, match=problem):
        Checkpoint(str(path))


def test_what_to_give_instead_is_said(path):
    with pytest.raises(CheckpointError, match="for GGUF, give the path of a file"):
        Checkpoint(str(path.parent))
    with pytest.raises(CheckpointError, match="there is no file"):
        Checkpoint(str(path.with_name("other.gguf")))
    with pytest.raises(CheckpointError, match="model_impl transformers cannot run"):
        Checkpoint(str(path), model_impl="transformers")


def test_a_saved_header_serves_until_the_file_changes(path, monkeypatch):
    before = Checkpoint(str(path)).digest(weights=False)
    with monkeypatch.context() as patch:
        patch.delattr(header, "_parse")
        assert Checkpoint(str(path)).digest(weights=False) == before

    times = path.stat()
    path.write_bytes(path.read_bytes().replace(b"assistant: ", b"ASSISTANT: "))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "ASSISTANT" in header.read_header(path).metadata["tokenizer.chat_template"]
    assert Checkpoint(str(path)).digest(weights=False) != before


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("f16", ["M-F16.gguf"]),
        ("Q4_K_M", ["M-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("Q8_0", LISTING[6:8]),
        ("M-1B-Q2_K.gguf", ["M-1B-Q2_K.gguf"]),
    ],
)
def test_a_tag_picks_one_model(tag, files):
    assert tagged_files("a/b", tag, LISTING) == files


@pytest.mark.parametrize(("tag", "problem"), [("Q2_K", "several"), ("Q6_K", "no GGUF.*M-BF16")])
def test_a_tag_that_picks_none_or_several_is_refused(tag, problem):
    with pytest.raises(CheckpointError, match=problem):
        tagged_files("a/b", tag, LISTING)


def test_only_the_tagged_files_are_fetched_and_then_serve_offline(parts, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshots" / "commit"
    fetched = []

    def download(repository, allow_patterns, **options):
        assert repository == "a/b"
        for name in allow_patterns:
            if name.endswith(".gguf"):
                fetched.append(name)
                (snapshot / "Q8_0").mkdir(parents=True, exist_ok=True)
                shutil.copy(tmp_path / name.removeprefix("Q8_0/"), snapshot / name)
        return snapshot

    def offline(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: LISTING)
    assert Checkpoint("a/b:q8_0").location.name == "a/b:q8_0"

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert Checkpoint("a/b:q8_0").kind == "llm"
    assert fetched == LISTING[6:8]
