"""What is pulled must open in the programs that people give it to."""

import numpy as np
import pytest
from safetensors import safe_open

from tensorloft import GgufHeader, InvalidInput
from tests.client.formats.files import read_all
from tests.support import needs


@pytest.mark.parametrize("metadata", [None, {"note": "x"}])
def test_torch_weights_are_pulled_with_the_format_that_transformers_needs(loft, tmp_path, metadata):
    torch = needs.module("torch")
    tree = {"torch": {"w": torch.ones(2)}, "through numpy": {"fc.weight": np.ones(2)}}
    version = loft.save("m", tree, metadata=metadata)

    for part in tree:
        for out in loft.pull(version, tmp_path / f"{part}.safetensors", path=(part,)):
            with safe_open(out, "numpy") as file:
                assert file.metadata() == {"format": "pt", **(metadata or {})}


@pytest.mark.parametrize(
    ("name", "rank", "cause"),
    [("n" * 75, 1, "75 bytes"), ("é" * 32, 1, "64 bytes"), ("a\0b", 1, "NUL"), ("w", 5, "5 axes")],
)
def test_a_gguf_file_that_ggml_cannot_read_is_not_written(loft, tmp_path, name, rank, cause):
    version = loft.save("m", {name: np.ones([1] * rank, np.float32)})
    with pytest.raises(InvalidInput, match=f"{cause}.*safetensors"):
        loft.pull(version, tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()


def test_the_longest_name_and_the_most_axes_that_ggml_reads_are_written(loft, tmp_path):
    (out,) = loft.pull(
        loft.save("m", {"n" * 63: np.ones([1] * 4, np.float32)}), tmp_path / "m.gguf"
    )
    assert GgufHeader.read(out).tensors[0][:2] == ("n" * 63, (1, 1, 1, 1))


@pytest.mark.parametrize(
    "as_text",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.decode(errors="replace").encode(),
        lambda data: data.decode("latin-1").encode(),
        lambda data: data.replace(b"\0", b" "),
    ],
    ids=["line ends", "replaced", "recoded", "spaces"],
)
@pytest.mark.parametrize(
    "metadata", [{"ten_letter": 200}, {"a": "b\nc", "d": 0.1}, {"a": "x" * 138}]
)
def test_a_gguf_file_that_was_saved_as_text_is_called_damaged(loft, tmp_path, as_text, metadata):
    tree = {"w": np.ones((10, 128), np.float32), "v": np.ones(3, np.float32)}
    (out,) = loft.pull(loft.save("m", tree, metadata=metadata), tmp_path / "m.gguf")
    out.write_bytes(as_text(out.read_bytes()))

    with pytest.raises(InvalidInput, match="is damaged"):
        read_all(out)
