"""What a webhook is told of, and how often."""

import time

import pytest

from tests.server.runs.launches import CRASHED, FAILED, FINISHED, MEASURES, RUNNING, STARTS, Run
from tests.support.server import wait_for


def live_run(loft, name="a"):
    return Run(loft, name=name, clock=iter(time.time, None))


def test_a_failure_gives_one_message_that_names_the_trial_and_links_to_it(loft, receiver):
    loft.webhooks.add(receiver.url)
    with loft.trial("sweep", "good") as trial:
        trial.log({"loss": 1.0}, step=1)
    with pytest.raises(ZeroDivisionError), loft.trial("sweep", "a") as trial:
        trial.log({"loss": 1.0}, step=1200)
        trial.log({"loss": 1 / 0}, step=1201)

    assert receiver.events_until_marker(loft) == ["trial.failed"]
    message = receiver.messages[0]
    assert [message[key] for key in ("experiment", "trial", "step")] == ["sweep", "a", 1200]
    assert message["text"].startswith("Trial sweep/a failed at step 1,200 (admin, on ")
    assert message["url"] == trial.url
    assert message["text"].endswith(f"\n{trial.url}")


@pytest.mark.parametrize("first", range(3))
def test_ranks_that_die_in_different_ways_give_one_message(loft, receiver, first):
    loft.webhooks.add(receiver.url, finished=True)
    run = live_run(loft)
    ranks = [run.launch(kind=STARTS) for _ in range(3)]
    ranks[0].log({1: 1.0})  # The others write nothing.
    ranks.pop(first).end(FAILED)
    ranks[0].end(CRASHED)
    ranks[1].end(FAILED)
    assert receiver.events_until_marker(loft) in (["trial.failed"], ["trial.crashed"])


def test_each_launch_that_dies_gives_its_own_message(loft, receiver):
    loft.webhooks.add(receiver.url)
    run = live_run(loft)
    for step in range(3):
        launch = run.launch()
        launch.log({step: 1.0})
        launch.end(FAILED)
        launch.end(FAILED)  # Its reply was lost.
    assert receiver.events_until_marker(loft) == ["trial.failed"] * 3


def test_lost_heartbeats_give_one_message_even_if_the_job_was_requeued(loft, receiver):
    loft.webhooks.add(receiver.url)
    run = live_run(loft)
    ranks = [run.launch(kind=STARTS) for _ in range(4)]
    [checkpoint] = ranks[0].train({5: 1.0})
    for rank in ranks:
        rank.report(RUNNING, timeout_s=0.3)
    requeued = run.launch(checkpoint)
    requeued.log({6: 1.0})
    assert receiver.wait(1)[0]["step"] == 5
    ranks[0].end(CRASHED)  # As the upload of its spool says.
    requeued.end(FAILED)
    assert receiver.events_until_marker(loft) == ["trial.crashed", "trial.failed"]


def test_a_job_that_was_only_cut_off_is_announced_again_when_it_dies(loft, receiver):
    loft.webhooks.add(receiver.url)
    launch = live_run(loft).launch(timeout_s=0.1)
    receiver.wait(1)
    launch.report(RUNNING)
    launch.end(FAILED)
    assert receiver.events_until_marker(loft) == ["trial.crashed", "trial.failed"]


def test_a_finish_is_announced_on_request_and_scoring_never_is(loft, receiver):
    loft.webhooks.add(receiver.url, finished=True)
    run = live_run(loft)
    ranks = [run.launch(kind=STARTS) for _ in range(2)]
    [checkpoint] = ranks[0].train({5: 1.0})
    ranks[1].log({5: 1.0}, "other")
    for rank in ranks:
        rank.end()
    loft.score("sweep/a@1", {"accuracy": 0.5})
    run.launch(checkpoint, kind=MEASURES).end(FAILED)
    run.launch(checkpoint).end(FINISHED)  # It found nothing left to do.
    assert receiver.events_until_marker(loft) == ["trial.finished"]


def test_a_stall_is_announced_once_for_all_ranks(loft, receiver):
    loft.webhooks.add(receiver.url, stall_s=0.3)
    run = live_run(loft)
    ranks = [run.launch(kind=STARTS) for _ in range(3)]
    ranks[0].log({7: 1.0})

    def beat_until(count):
        wait_for(lambda: any(e.report(RUNNING) for e in ranks) or len(receiver.messages) == count)

    beat_until(1)
    ranks.append(live_run(loft, "b").launch())  # Its stall shows that the server has looked again.
    beat_until(2)
    assert receiver.events_until_marker(loft) == ["trial.stalled"] * 2
    assert [(each["trial"], each["step"]) for each in receiver.messages[:2]] == [
        ("a", 7),
        ("b", None),
    ]


def test_old_news_is_not_sent(loft, receiver):
    run = live_run(loft, "before")
    run.launch(timeout_s=0.01)
    wait_for(lambda: run.trial.state == CRASHED)
    loft.webhooks.add(receiver.url)
    Run(loft, name="uploaded years later").launch().end(FAILED)
    live_run(loft, "after").launch(timeout_s=0.01)
    receiver.wait(1)
    assert receiver.events_until_marker(loft) == ["trial.crashed"]
    assert receiver.messages[0]["trial"] == "after"


def test_an_alias_is_announced_when_it_moves(loft, receiver):
    loft.webhooks.add(receiver.url)
    with loft.trial("sweep", "a") as trial:
        versions = [trial.save([step], step) for step in (10, 20)]
    for version in *versions, versions[1]:
        loft.alias(version, "production")
    loft.unalias("sweep/a@production")
    assert receiver.events_until_marker(loft) == ["alias.moved"] * 3
    moves = [(each["previous_ref"], each["ref"]) for each in receiver.messages[:3]]
    assert moves == [(None, "sweep/a@1"), ("sweep/a@1", "sweep/a@2"), ("sweep/a@2", None)]
    assert receiver.messages[1]["trial"] == "a"
    assert receiver.messages[1]["text"].startswith(
        "admin pointed sweep/a@production at version 2 (step 20). The alias was at version 1.\n"
    )


def test_users_text_mentions_nobody(loft, receiver):
    loft.webhooks.add(receiver.url)
    name = "<!channel> <@U1> @here x@everyone & <http://127.0.0.1|y>"
    live_run(loft, name).launch().end(FAILED)
    [message] = receiver.wait(1)
    assert message["trial"] == name
    assert "&lt;!channel&gt;" in message["text"]
    assert not any(each in message["text"] for each in ("<", "@U1", "@here", "@everyone", " & "))
