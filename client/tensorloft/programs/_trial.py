"""Questions about a trial's checkpoints."""

from tensorloft._base import TrialBase


class TrialQuestions(TrialBase):
    pass
