"""Webhooks hear of what is surely wrong in a trial's weights, and of nothing that may be meant."""

from tests.support.walks import Walk


def test_an_alarm_is_sent_once_with_nobody_asking_and_a_note_never(loft, receiver):
    loft.webhooks.add(receiver.url)
    walk = Walk()
    first_layer = walk.state["layers"][0]
    with loft.trial("sweep", "a") as trial:
        for step in range(10, 90, 10):
            walk.step(spike=step == 50)["layers"][0] = first_layer
            trial.save(walk.state, step, keep_last=1)
            if step == 50:
                [message] = receiver.wait(1)
        assert [(e.kind, e.is_alarm) for e in trial.findings()] == [
            ("spike", True),
            ("frozen", False),
        ]

    assert (message["kind"], message["step"], message["tensors"]) == ("spike", 50, ["layers.2.w"])
    assert "sweep/a has a problem in its weights: layers.2.w changed" in message["text"]
    assert receiver.events_until_marker(loft) == ["trial.finding"]
