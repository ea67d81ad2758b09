"""What a board's projector is given, and who is given it."""

from contextlib import closing

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from tensorboardX import SummaryWriter

import tensorloft
from tensorloft._api.embeddings import read_labels, read_matrix
from tensorloft._core.settings import Settings
from tensorloft.proto.v1 import embeddings_pb2 as pb
from tensorloft.proto.v1.embeddings_pb2_grpc import EmbeddingServiceStub
from tensorloft_server.domains import Domains
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.endpoints import Endpoints
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store
from tests.server.boards.visits import request, visit
from tests.support import needs

ROUTES = "data/plugin/projector"
WORDS = np.arange(24, dtype=np.float32).reshape(6, 4)


def ask(server, board, route, **query):
    return visit(server, board, f"{ROUTES}/{route}", **query)


def names(server, board, run):
    return [each["tensorName"] for each in ask(server, board, "info", run=run).json()["embeddings"]]


def matrix(server, board, run, name, **query):
    reply = ask(server, board, "tensor", run=run, name=name, **query)
    assert reply.status == 200, reply.text
    return np.frombuffer(reply.body, "<f4")


def board_on(loft, **trees):
    for name, tree in trees.items():
        with loft.trial("lm", name) as trial:
            trial.save(tree, 1)
    return loft.boards.launch([loft.experiment("lm").id])


def write_embedding(run, values=WORDS, tag="words", **options):
    with SummaryWriter(str(run)) as writer:
        writer.add_embedding(values, tag=tag, global_step=7, **options)


def test_embeddings_of_every_float_type_are_shown_and_nothing_else(server, loft):
    values = np.resize([0.5, 1, 2, 4, 1], (40_000, 4))
    kinds = "bfloat16", "float8_e4m3fn", "float4_e2m1fn"
    dtypes = [np.float16, np.float64, *(getattr(ml_dtypes, kind) for kind in kinds)]
    embed = {np.dtype(each).name: values.astype(each) for each in dtypes}
    others = {"dense": WORDS, "embed_ids": WORDS.astype(int), "opt_state": {"mu": {"embed": WORDS}}}
    board = board_on(loft, a={"embed": embed, **others}, b={"dense": WORDS})

    assert visit(server, board, "data/plugins_listing").json()["projector"]["enabled"]
    assert ask(server, board, "runs").json() == ["a"]
    assert names(server, board, "a") == sorted(f"embed.{name}" for name in embed)
    for name in embed:
        found = matrix(server, board, "a", f"embed.{name}", num_rows=30_001)
        np.testing.assert_array_equal(found, values[:30_001].ravel())
    assert ask(server, board, "tensor", run="a", name="dense").status == 404
    assert ask(server, board, "tensor", run="a", name="embed.float16", num_rows=-1).status == 400


def test_a_quantised_matrix_is_shown_as_floats(server, loft, tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(0).random((5, 64), np.float32), kind)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("token_embd.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    board = board_on(loft, a={"dense": WORDS})

    loft.trial("lm", "a").push(tmp_path / "model.gguf", 2)

    found = matrix(server, board, "a", "token_embd.weight", num_rows=3)
    np.testing.assert_array_equal(found, gguf.dequantize(blocks, kind)[:3].ravel())


def test_the_newest_checkpoint_is_the_one_on_the_trials_line(server, loft):
    with loft.trial("lm", "a") as trial:
        good = trial.save({"wte": WORDS}, 1)
        trial.save({"wte": WORDS * np.nan}, 2)
    board = loft.boards.launch([loft.experiment("lm").id])
    assert np.isnan(matrix(server, board, "a", "wte")).all()

    with loft.trial("lm", "a") as trial:
        trial.resume({"wte": WORDS}, version=good.ref)
        trial.log({"loss": 1.0}, step=3)

    np.testing.assert_array_equal(matrix(server, board, "a", "wte"), WORDS.ravel())


def test_weights_go_only_to_their_own_board_and_to_links_made_for_that(server, loft, experiment):
    other = loft.boards.launch([experiment.id])
    board = board_on(loft, a={"wte": WORDS})
    plain, chosen = loft.boards.share(board.id), loft.boards.share(board.id, weights=True)
    tensor = f"{ROUTES}/tensor?run=a&name=wte"

    assert request(chosen.url + tensor).body == WORDS.tobytes()
    assert [each.weights for each in loft.boards.shares(board.id)] == [False, True]
    assert request(plain.url + tensor).status == 404
    assert request(f"{plain.url}experiment/{board.id}/{tensor}").status == 404
    assert request(f"{plain.url}{ROUTES}/runs").json() == []
    assert not request(f"{plain.url}data/plugins_listing").json()["projector"]["enabled"]
    assert visit(server, other, tensor).status == 404


def test_any_matrix_of_any_version_gets_one_board_that_shows_it_alone(start_server):
    server = start_server()
    settings = Settings(data=server.data)
    store = open_store(open_catalog(server.data, None), open_blobs(server.data, None))
    with closing(store.catalog), server.connect() as loft:
        domains = Domains(Runtime(settings, store, Endpoints(settings, 0, 0)))
        admin, open_projector = domains.access.caller_for(1), domains.boards.open_projector
        for scale in 1, 2:
            loft.save("model", {"layers": [{"w": scale * WORDS, "b": WORDS[0]}], "wte": WORDS})

        address = open_projector(admin, "model@1", ("layers", 0, "w"))

        (board,) = loft.boards.list()
        assert address == f"{board.service_address}#projector"
        assert open_projector(admin, "model@1", ("layers", 0, "w")) == address
        assert open_projector(admin, "model", ("layers", 0, "w")) != address
        assert ask(server, board, "runs").json() == ["model@1"]
        assert visit(server, board, "data/plugins_listing").json()["projector"]["enabled"]
        assert names(server, board, "model@1") == ["layers[0].w"]
        found = matrix(server, board, "model@1", "layers[0].w")
        np.testing.assert_array_equal(found, WORDS.ravel())
        with pytest.raises(tensorloft.InvalidInput, match="not a matrix"):
            open_projector(admin, "model", ("layers", 0, "b"))
        loft.delete("model@1")
        assert "version that it showed has been deleted" in visit(server, board).text


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:tensorboardX")
def test_a_synced_embedding_is_stored_once_and_is_no_checkpoint(server, loft, tmp_path):
    logs, images = tmp_path / "logs", np.random.default_rng(0).random((6, 3, 8, 8))
    write_embedding(logs / "a", metadata=["é", " ", *"cdef"], label_img=images)
    synced = loft.sync(logs, "lm")
    board, wanted = loft.boards.launch([synced.id]), {"run": "a", "name": "words:00007"}
    stub = loft._session.connection.stub(EmbeddingServiceStub)
    listing = pb.ListEmbeddingsRequest(trial_id=synced.trials[0].id)

    np.testing.assert_array_equal(matrix(server, board, **wanted), WORDS.ravel())
    assert ask(server, board, "metadata", **wanted).text.split() == ["é", "␣", *"cdef"]
    sprite = (logs / "a/00007/words/sprite.png").read_bytes()
    assert ask(server, board, "sprite_image", **wanted).body == sprite
    assert loft.trees() == []

    write_embedding(logs / "a", tag="later")
    loft.sync(logs, "lm")
    assert [e.name for e in stub.ListEmbeddings(listing).embeddings] == [
        wanted["name"],
        "later:00007",
    ]

    write_embedding(logs / "a", -WORDS)
    loft.sync(logs, "lm")
    assert [e.name for e in stub.ListEmbeddings(listing).embeddings] == [
        "later:00007",
        wanted["name"],
    ]
    short = pb.Embedding(name=wanted["name"], row_count=2, column_count=2)
    cut = pb.PutEmbeddingRequest(trial_id=listing.trial_id, embedding=short, tensor=b"1234")
    with pytest.raises(tensorloft.InvalidInput, match="needs 16"):
        stub.PutEmbedding(iter([cut]))
    np.testing.assert_array_equal(matrix(server, board, **wanted), -WORDS.ravel())

    loft.delete_trial("lm", "a")
    assert ask(server, board, "runs").json() == []


def test_sync_reads_nothing_outside_its_folder_and_says_what_it_leaves(server, loft, tmp_path):
    logs, outside, notices = tmp_path / "logs", tmp_path / "outside.tsv", []
    logs.mkdir()
    for path, text in (outside, "1\t2\n"), (logs / "good.tsv", "3\t4\n"), (logs / "bad.tsv", "1,2"):
        path.write_text(text)
    (logs / "link.tsv").symlink_to(outside)
    paths = "../outside.tsv", outside, "link.tsv", "bad.tsv", "good.tsv"
    (logs / "projector_config.pbtxt").write_text(
        "".join(f'embeddings {{ tensor_path: "{p}" metadata_path: "link.tsv" }}' for p in paths)
    )

    board = loft.boards.launch([loft.sync(logs, "lm", notice=notices.append).id])

    (shown,) = ask(server, board, "info", run=".").json()["embeddings"]
    assert shown == {"tensorName": "good.tsv", "tensorShape": [1, 2]}
    assert ["is outside" in each for each in notices] == [True, True, True, False]
    assert "bad.tsv is not a UTF-8 file of tab-separated numbers" in notices[-1]


def test_files_saved_on_windows_are_read_and_labels_never_shift():
    assert read_matrix(b"\xef\xbb\xbf1\t2e-1\t\r\n\r\n3\t4\r\n").tolist() == [
        [1, np.float32(0.2)],
        [3, 4],
    ]
    assert read_matrix(WORDS.tobytes(), (6, 4)).tolist() == WORDS.tolist()
    assert read_labels(b"\xef\xbb\xbfword\tn\r\na\t1\r\n\r\n", 1) == b"word\tn\na\t1\n"
    with pytest.raises(ValueError, match="3 labels for 2 rows"):
        read_labels(b"word\na\nb\n", 2)


@pytest.mark.parametrize("kind", ["ByteLevelBPETokenizer", "SentencePieceUnigramTokenizer"])
def test_an_embedding_is_labelled_by_its_versions_tokenizer(server, loft, tmp_path, kind):
    tokenizer = getattr(needs.module("tokenizers"), kind)()
    tokenizer.train_from_iterator(["the king\tand the café\n"] * 9, show_progress=False)
    tokenizer.add_tokens(["<new one>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    padded = np.ones((tokenizer.get_vocab_size() + 3, 2), np.float32)
    save_file({"wte.weight": padded, "wpe.weight": padded + 1}, tmp_path / "model.safetensors")
    with loft.trial("lm", "a") as trial:
        trial.push(tmp_path, 1)
    board = loft.boards.launch(trial_ids=[trial.id])

    info = ask(server, board, "info", run="a").json()["embeddings"]
    labels = ask(server, board, "metadata", run="a", name="wte.weight").text.split("\n")[:-1]

    assert [each["tensorName"] for each in info if "metadataPath" in each] == ["wte.weight"]
    spelled = "".join(labels[row] for row in tokenizer.encode("the king café").ids)
    assert spelled.lstrip("\u2581") == "the\u2581king\u2581café"
    assert (len(labels), labels[-4]) == (len(padded), "<new\u2581one>")
    assert all(label.strip() and "\t" not in label for label in labels)


def test_a_gguf_file_gives_its_words_and_a_broken_tokenizer_none(server, loft, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_token_list([*"abcde", "king"])
    writer.add_tensor("token_embd.weight", WORDS)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    loft.trial("lm", "a").flush()
    loft.push(tmp_path / "model.gguf", "lm/a", step=1)
    board = loft.boards.launch([loft.experiment("lm").id])
    asked = {"run": "a", "name": "token_embd.weight"}
    assert ask(server, board, "metadata", **asked).text.split() == [*"abcde", "king"]

    (tmp_path / "tokenizer.json").write_text('{"model": 7}')
    loft.push(tmp_path, "lm/a", step=2)
    assert ask(server, board, "metadata", **asked).status == 404
    assert ask(server, board, "tensor", **asked).status == 200
