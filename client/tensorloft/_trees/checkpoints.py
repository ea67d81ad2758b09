"""A trial's checkpoints."""

from tensorloft._base import TrialBase


class TrialCheckpoints(TrialBase):
    pass
