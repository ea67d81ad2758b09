import json

import pytest
from safetensors.numpy import load_file, save_file

from tensorloft import InvalidInput, NotFound
from tensorloft._formats.detect import default_name, is_checkpoint
from tests.client.formats.files import assert_same, floats, read_all
from tests.support import needs

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = {FIRST: {"z": floats(4), "é": floats(2, seed=1)}, SECOND: {"a": floats(3, 2, seed=2)}}
TENSORS = SHARDS[FIRST] | SHARDS[SECOND]


def index_text(**homes):
    weight_map = {name: shard for shard, tensors in SHARDS.items() for name in tensors} | homes
    index = {"metadata": {"total_parameters": 12, "total_size": 48}, "weight_map": weight_map}
    return json.dumps(index, indent=2, ensure_ascii=False)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name, tensors in SHARDS.items():
        save_file(tensors, folder / name, {"format": "pt"})
    (folder / INDEX).write_bytes(index_text().encode())
    (folder / "config.json").write_text("{}")
    return folder


def test_shards_are_one_tree_and_come_back_whole_or_as_they_were(loft, folder, tmp_path):
    loft.push(folder, "m")
    assert_same(loft.load("m"), TENSORS)

    (whole,) = loft.pull("m", tmp_path / "whole.safetensors")
    assert_same(load_file(whole), TENSORS)
    for target in f"{tmp_path}/new/folder/", tmp_path / INDEX:
        *shards, index = (each for each in loft.pull("m", target) if each.name != "config.json")
        assert [each.name for each in (*shards, index)] == [FIRST, SECOND, INDEX]
        assert all(each.read_bytes() == (folder / each.name).read_bytes() for each in shards)
        assert json.loads(index.read_text()) == json.loads(index_text())


def test_transformers_loads_what_was_cut_into_shards(loft, tmp_path):
    torch, transformers = needs.module("torch"), needs.module("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=8, n_positions=4)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "in", max_shard_size=3000)
    config.save_pretrained(tmp_path / "out")

    written = loft.pull(loft.push(tmp_path / "in", "m"), tmp_path / "out", shard_bytes=2000)

    assert len(written) > 3
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_shards_are_not_hidden_behind_an_older_whole_file(loft, folder, tmp_path):
    loft.pull(loft.push(folder, "m"), tmp_path / "model.safetensors")
    with pytest.raises(InvalidInput, match="instead of the shards"):
        loft.pull("m", tmp_path)


@pytest.mark.parametrize(
    "saved",
    [
        index_text().encode("utf-8-sig"),
        index_text().encode("utf-16"),
        f"\n {index_text()}\n\n".replace("\n", "\r\n").encode(),
        index_text(a=f" {SECOND} ", z=f"./{FIRST}").encode(),
        index_text(a=SECOND.upper(), z=f".\\{FIRST}").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "spaces", "letter case"],
)
def test_an_index_reads_the_same_however_it_was_saved(folder, saved):
    clean = read_all(folder)
    (folder / INDEX).write_bytes(saved)
    assert read_all(folder) == read_all(folder / INDEX) == clean


def test_upper_case_file_names_make_no_difference(folder):
    clean = read_all(folder)
    for path in list(folder.iterdir()):
        path.rename(path.with_name(path.name.upper()))
    assert read_all(folder) == clean


def test_a_hugging_face_cache_of_links_is_read_and_named(folder, tmp_path):
    clean = read_all(folder)
    repository = tmp_path / "hub" / "models--org--tiny"
    (snapshot := repository / "snapshots" / "0123abcd").mkdir(parents=True)
    (repository / "blobs").mkdir()
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(repository / "blobs" / f"{number:064x}")
        (snapshot / path.name).symlink_to(f"../../blobs/{number:064x}")

    assert read_all(snapshot) == read_all(snapshot / INDEX) == clean
    assert is_checkpoint(snapshot)
    assert default_name(snapshot) == "org/tiny"
    (snapshot / SECOND).resolve().unlink()
    with pytest.raises(NotFound, match=r"is a link to .* which is missing"):
        read_all(snapshot)


@pytest.mark.parametrize(
    "entry", ["../x", "sub/../../x", "..\\x", "{parent}/x", "C:x", " ../x", ""]
)
def test_an_index_cannot_name_a_file_outside_its_folder(folder, entry):
    (folder / "sub").mkdir()
    (folder / SECOND).rename(folder.parent / "x")
    (folder / INDEX).write_bytes(index_text(a=entry.format(parent=folder.parent)).encode())
    with pytest.raises(InvalidInput, match="outside its folder"):
        read_all(folder)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (index_text(a="gone.safetensors"), "'gone.safetensors', which is missing"),
        (index_text(a="nul\0"), "which is missing"),
        (index_text(a="x" * 5000), "which is missing"),
        (index_text(a=INDEX), "all safetensors or all PyTorch"),
        (index_text(b=FIRST), "'b' is in .* but it is missing there"),
        (index_text(a=2), "no file name"),
        (index_text()[:-9], "not valid JSON"),
        ('{"weight_map": []}', "not a shard index"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_index_is_refused_with_the_cause(folder, text, cause):
    (folder / INDEX).write_bytes(text.encode())
    with pytest.raises(InvalidInput, match=cause):
        read_all(folder)


def test_the_index_decides_between_copies_and_loses_no_unlisted_tensor(loft, folder):
    save_file(SHARDS[FIRST] | {"a": floats(1), "extra": floats(5)}, folder / FIRST)
    assert_same(loft.load(loft.push(folder, "m")), TENSORS | {"extra": floats(5)})


def test_numbered_shards_need_no_index_but_must_be_complete_and_distinct(folder):
    data = read_all(folder)[1]
    (folder / INDEX).unlink()
    assert read_all(folder)[1] == data
    save_file(TENSORS, folder / SECOND)
    with pytest.raises(InvalidInput, match="is in both"):
        read_all(folder)
    (folder / FIRST).unlink()
    with pytest.raises(InvalidInput, match=f"{FIRST} is missing"):
        read_all(folder)
