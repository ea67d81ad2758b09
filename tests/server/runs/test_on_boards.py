"""What a board draws from our store, beside what stock TensorBoard draws from the files."""

import io
import json
import urllib.request
from contextlib import suppress

import numpy as np

from tensorloft._api.logged_images import as_images
from tests.support import events, needs
from tests.support.server import wait_for

SERIES_ROUTES = {
    "scalars": "scalars",
    "histograms": "histograms",
    "distributions": "distributions",
    "text": "text",
    "pr_curves": "pr_curves",
    "images": "images",
    "audio": "audio",
    "mesh": "meshes",
}
BLOB_ROUTES = {"images": "individualImage", "audio": "individualAudio"}


def post(board, route, body):
    headers = {"Authorization": f"Bearer {board.token}", "Content-Type": "text/plain"}
    request = urllib.request.Request(
        f"{board.url}/data/{route}", json.dumps(body).encode(), headers
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def fetched(board, route, query):
    status, body = events.fetch(f"{board.url}/data/{route}?{query}", board.token)
    assert status == 200, body
    return body


def drawn(board):
    """Everything that each plugin serves, with blobs in place of their keys."""
    active = board.json("plugins_listing")
    data = {"runs": sorted(board.json("runs"))}
    for plugin, route in SERIES_ROUTES.items():
        data[plugin, "active"] = active[plugin]["enabled"]
        data[plugin] = listing = board.json(f"plugin/{plugin}/tags")
        for run, tag in [(run, tag) for run, tags in listing.items() for tag in tags]:
            points = board.json(f"plugin/{plugin}/{route}", run=run, tag=tag, sample=0)
            for point in points if plugin in BLOB_ROUTES else ():
                point["query"] = fetched(
                    board, f"plugin/{plugin}/{BLOB_ROUTES[plugin]}", point["query"]
                )
            data[plugin, run, tag] = points
    data["graphs"] = graphs = board.json("plugin/graphs/info")
    for run, info in graphs.items():
        if info["run_graph"]:
            data["graphs", run] = board.bytes("plugin/graphs/graph", run=run)
        for tag in [tag for tag, each in info["tags"].items() if each["conceptual_graph"]]:
            data["graphs", run, tag] = board.get(
                "plugin/graphs/graph", run=run, tag=tag, conceptual="true"
            )
    data["layout"] = board.json("plugin/custom_scalars/layout")
    data["timeseries"] = board.json("plugin/timeseries/tags")
    for runs in [
        each["runTagInfo"] for each in map(data["timeseries"].get, ["scalars", "histograms"])
    ]:
        runs.update({run: sorted(tags) for run, tags in runs.items()})
    data["hparams"] = post(board, "plugin/hparams/experiment", {})
    wanted = {
        "sliceSize": 100,
        "allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_RUNNING"],
    }
    data["sessions"] = post(board, "plugin/hparams/session_groups", wanted)
    return data


def assert_stock_draws(expected, logdir, rust):
    with events.stock_tensorboard(logdir, rust) as stock:
        theirs = {}

        def has_loaded():
            # It answers while it loads, and says nothing when it is done.
            with suppress(AssertionError, urllib.error.HTTPError):
                theirs.update(drawn(stock))
            return all(theirs.get(key) == value for key, value in expected.items())

        with suppress(AssertionError):
            wait_for(has_loaded)
    assert {key: theirs.get(key) for key in expected} == expected


def test_real_event_files_are_drawn_as_stock_tensorboard_draws_them(server, loft):
    corpus = needs.shared("corpus/events")
    ours = drawn(events.launch_board(server, loft, loft.sync(corpus)))

    assert len(ours["runs"]) == 6 and ours["graphs"] and ours["sessions"]["sessionGroups"]
    assert_stock_draws(ours, corpus, rust=True)


def test_every_summary_of_pytorch_is_drawn_as_stock_tensorboard_draws_it(server, loft, tmp_path):
    torch = needs.module("torch")
    needs.module("PIL")
    from torch.utils.tensorboard import SummaryWriter

    torch.manual_seed(0)
    with SummaryWriter(tmp_path / "run") as writer:
        writer.add_graph(torch.nn.Linear(2, 2), torch.ones(1, 2))
        writer.add_custom_scalars({"both": {"losses": ["Multiline", ["loss", "new"]]}})
        writer.add_hparams({"lr": 0.1, "opt": "adam", "amp": True}, {"score": 0.5}, run_name="h")
        for step in range(5):
            writer.add_scalar("loss", 1 / (step + 1), step)
            writer.add_scalar("new", step / 3, step, new_style=True)
            writer.add_scalars("pair", {"x": step, "y": -step}, step)
            writer.add_histogram("weights", torch.randn(500), step)
            writer.add_histogram("few", torch.randn(500), step, bins=5)
            writer.add_histogram_raw("none", 0, 0, 0, 0, 0, [1, 2], [0, 0], step)
            writer.add_image("image", torch.rand(3, 8, 6), step)
            writer.add_images("batch", torch.rand(2, 3, 8, 6), step)
            writer.add_audio("audio", torch.rand(100) - 0.5, step, sample_rate=8000)
            writer.add_text("text", f"**step** {step} <b>", step)
            writer.add_pr_curve("pr", torch.rand(50) > 0.5, torch.rand(50), step)
            writer.add_mesh("mesh", torch.rand(1, 4, 3), global_step=step)
            writer.add_tensor("tensor", torch.rand(2, 2), step)

    ours = drawn(events.launch_board(server, loft, loft.sync(tmp_path)))

    assert all(ours[plugin, "active"] for plugin in SERIES_ROUTES)
    assert ours["graphs", "run"] and ours["layout"] and ours["sessions"]["sessionGroups"]
    # Its two loaders disagree on these: the default one leaves empty buckets at a histogram's
    # ends, with their edges reversed, and does not say that audio is WAV.
    disputed = {
        key: ours.pop(key)
        for key in list(ours)
        if len(key) == 3 and key[0] in ("histograms", "distributions", "audio")
    }
    assert len(disputed) == 7
    assert_stock_draws(ours, tmp_path, rust=True)
    assert_stock_draws(disputed, tmp_path, rust=False)


def test_twenty_spikes_in_twenty_thousand_points_all_show(server, loft, tmp_path):
    random = np.random.default_rng(0)
    values = np.linspace(3, 1, 20_000) + random.normal(0, 0.05, 20_000)
    spikes = random.choice(20_000, 20, replace=False)
    values[spikes] += random.choice([-2, 2], 20)
    events.append(tmp_path, events.curve(enumerate(values.tolist())))
    board = events.launch_board(server, loft, loft.sync(tmp_path))

    steps = [step for _, step, _ in board.json("plugin/scalars/scalars", run=".", tag="loss")]

    assert len(steps) <= 1000
    assert {0, 19_999, *spikes} <= set(steps)


def test_awkward_tags_and_nan_reach_the_board(server, loft):
    tags = ["a,b", "timing(s)/gen", "mean@1", "50% & more?#"]
    with loft.trial("sweep", "a b") as trial:
        trial.log(dict.fromkeys(tags, np.nan), 2**33)
    board = events.launch_board(server, loft, loft.experiment("sweep"))
    for tag in tags:
        ((_, step, value),) = board.json("plugin/scalars/scalars", run="a b", tag=tag)
        assert (step, str(value).lower()) == (2**33, "nan")


def test_what_a_trial_logs_directly_is_drawn(server, loft):
    with loft.trial("sweep", "a") as trial:
        trial.log_hparams({"lr": 0.1, "opt": "adam"})
        trial.log({"loss": 0.5}, 1)
        trial.log_text("notes", "**bold**", 1)
        trial.log_histogram("weights", [0, 1, 1, 4, np.nan], 1, bins=2)
        trial.log_histogram("weights", np.ones((2, 3)), 2)
        trial.log_histogram("weights", [], 3)
        trial.log_histogram("weights", [-1e308, 1e308], 4, bins=2)
        for step in range(30):
            trial.log_image("image", b"GIF89a%d" % step, step)

    ours = drawn(events.launch_board(server, loft, loft.experiment("sweep")))

    assert ours["text", "a", "notes"][0]["text"] == "<p><strong>bold</strong></p>"
    assert [buckets for _, _, buckets in ours["histograms", "a", "weights"]] == [
        [[0, 2, 3], [2, 4, 1]],
        [[1, 1, 6]],
        [],
        [[-1e308, 0, 1], [0, 1e308, 1]],
    ]
    images = [point["query"] for point in ours["images", "a", "image"]]
    assert (len(images), images[0], images[-1]) == (10, b"GIF89a0", b"GIF89a29")
    (group,) = ours["sessions"]["sessionGroups"]
    assert group["hparams"] == {"lr": 0.1, "opt": "adam"}
    assert [(each["name"]["tag"], each["value"]) for each in group["metricValues"]] == [
        ("loss", 0.5)
    ]


def test_images_of_any_layout_and_framework_keep_their_pixels():
    image_module, torch = needs.module("PIL.Image"), needs.module("torch")
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
    palette = image_module.fromarray(pixels[..., :3]).quantize(8)
    for given, expected in [
        (pixels, pixels),
        (pixels[..., 0].astype(int), pixels[..., 0]),
        (pixels[::-1, :, :2] / 255, pixels[::-1, :, :2]),
        (torch.tensor(pixels[..., :3] / 255, requires_grad=True).permute(2, 0, 1), pixels[..., :3]),
        (torch.tensor([[-1, 2, np.nan]]).bfloat16(), [[0, 255, 0]]),
        (palette, palette.convert("RGBA")),
    ]:
        decoded = image_module.open(io.BytesIO(as_images(given)[0].encoded))
        assert np.array_equal(decoded, expected)
