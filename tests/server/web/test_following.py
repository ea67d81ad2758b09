"""A trial's page, open in Chromium while the trial runs."""

import signal
import subprocess
import sys
from pathlib import Path

from tests.server.web.test_browser import chromium, enter, page  # noqa: F401
from tests.server.webhooks.conftest import receiver  # noqa: F401

JOB = Path(__file__).with_name("jobs") / "training.py"


def wait_for_loss(page, value):  # noqa: F811
    page.get_by_text(f"last {value} ·").wait_for()


def test_the_page_follows_and_keeps_the_readers_place(page, loft, workspace):  # noqa: F811
    complaints = []
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.set_viewport_size({"width": 1000, "height": 400})
    with loft.trial("sweep", "a") as trial:
        trial.log_hparams({f"flag_{number}": number for number in range(20)})
        trial.log({"loss": 9}, step=1)
        trial.save([1], 1)
        enter(page, loft, workspace, f"trials/{trial.id}")
        page.get_by_text("8 more").click()
        page.get_by_text("Add labels or a note").click()
        page.get_by_label("Note").fill("Half a thou")
        page.get_by_label("Find a curve").fill("lo")
        top = page.locator("#curves").bounding_box()["y"]

        trial.log({"loss": 8}, step=2)
        trial.save([2], 2)
        wait_for_loss(page, 8)
        assert page.locator("#curves").bounding_box()["y"] == top
        assert page.locator("#hyperparameters details[open]").count() == 1
        page.keyboard.type("ss")
        assert page.get_by_label("Find a curve").input_value() == "loss"

        page.locator("#checkpoints tbody").select_text()
        selected = page.evaluate("getSelection().toString()")
        assert selected.count("@") == 2
        trial.log({"loss": 7}, step=3)
        trial.save([3], 3)
    page.locator("h1").get_by_text("Finished").wait_for()
    wait_for_loss(page, 7)
    assert page.evaluate("getSelection().toString()") == selected
    page.evaluate("getSelection().removeAllRanges()")
    page.locator("#checkpoints").get_by_role("link", name="@3").wait_for()

    page.get_by_label("New labels").fill("baseline")
    page.get_by_role("button", name="Save").click()
    page.locator(".note").get_by_text("Half a thou").wait_for()
    assert list(loft.get_trial("sweep", "a").labels) == ["baseline"]
    for number in 1, 2:
        page.get_by_text("Set or move an alias").click()
        page.get_by_label("Alias").fill("production")
        page.get_by_label("Checkpoint", exact=True).select_option(f"sweep/a@{number}")
        with page.expect_navigation():
            page.get_by_role("button", name="Set alias").click()
    with page.expect_navigation():
        page.get_by_role("button", name="Move the alias").click()
    assert loft.version("sweep/a@production").number == 2

    loft.delete_experiment("sweep")
    page.get_by_text("This trial was deleted").wait_for()
    assert complaints == []


def test_an_open_page_shows_why_each_launch_died_and_a_webhook_is_told_once(
    page,  # noqa: F811
    receiver,  # noqa: F811
    server,
    loft,
    workspace,
):
    loft.webhooks.add(receiver.url)
    trial = loft.trial("sweep", "a", capture=False)
    trial.close()
    enter(page, loft, workspace, f"trials/{trial.id}")
    page.evaluate("window.neverReloaded = true")
    state, cause, output = (page.locator(each) for each in ("h1", "#cause", "#output"))
    endings = [
        (None, "Failed", "MemoryError: tried to allocate 20 GiB"),
        (signal.SIGTERM, "Failed", "It was ended by SIGTERM."),
        (signal.SIGKILL, "Crashed", "Its heartbeat stopped"),
    ]
    command = sys.executable, JOB, server.address, server.token, workspace
    for step, (number, verb, why) in enumerate(endings, 1):
        with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as job:
            print(file=job.stdin, flush=True)
            wait_for_loss(page, 100 - step)
            output.get_by_text(last_line := f"step {step} is done").wait_for()
            state.get_by_text("Running").wait_for()
            assert cause.inner_text().strip() == ""
            page.locator("#system").get_by_role("heading", name="Memory of the job").wait_for()
            if number:
                job.send_signal(number)
            else:
                print("too large", file=job.stdin, flush=True)
                last_line = "doubling the batch"
            job.wait()
        state.get_by_text(verb).wait_for()
        cause.locator(".why").get_by_text(why).wait_for()
        cause.locator(".terminal").get_by_text(last_line).wait_for()
        assert cause.locator("h2").inner_text() == f"{verb} at step {step}"
        assert why in receiver.wait(step)[step - 1]["text"]
    assert receiver.events_until_marker(loft) == ["trial.failed", "trial.failed", "trial.crashed"]
    assert page.evaluate("window.neverReloaded")
