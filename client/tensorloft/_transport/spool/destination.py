"""The store, workspace and trial that a writer's points and saves are meant for."""

import json
import re
from dataclasses import dataclass, fields

from blake3 import blake3

from tensorloft._core.errors import NotFound
from tensorloft._transport.credentials import parse_addresses, same_server
from tensorloft.proto.v1 import runs_pb2


@dataclass
class Destination:
    """Identifies a trial in a workspace of a store. With no trial name, only the workspace.

    Fields that come from the server are empty until the server has been reached.
    """

    address: str
    workspace: str
    store_id: str = ""
    experiment: str = ""
    trial: str = ""
    resume_policy: int = runs_pb2.RESUME_POLICY_UNSPECIFIED
    open_request_id: str = ""
    trial_id: int = 0
    trial_created_us: int = 0
    """Distinguishes the trial from another that was given the same id after a restore."""
    folder: str = ""
    """The full path of the folder that the trial is named after, if it is named after one."""
    stem: str = ""
    """The name to request when the server may choose a different one. `trial` is then a guess."""
    tree: str = ""
    workspace_identity: str = ""
    """Identifies the workspace even after a rename, or after another workspace takes its name."""

    @property
    def label(self) -> str:
        return f"trial {self.trial!r}" if self.trial else "this client"

    @property
    def name_key(self) -> str:
        return self._key_of(self.trial)

    @property
    def file_keys(self) -> tuple[str, str]:
        """The keys in the names of the trial's spool files: one for `trial`, and one for `stem`."""
        return self.name_key, self._key_of(self.stem or self.trial)

    @property
    def tree_name(self) -> str:
        return self.tree or f"{self.experiment}/{self.trial}".replace("@", "%40")

    def check(self) -> None:
        """Raise `TypeError`, `ValueError` or `InvalidInput` if a field could never be sent."""
        for each in fields(self):
            if type(getattr(self, each.name)) is not each.type:
                raise TypeError(f"{each.name} is of the wrong type")
        if self.address:
            parse_addresses(self.address)
        if not re.fullmatch("([0-9]+~[0-9]+)?", self.workspace_identity):
            raise ValueError("workspace_identity is malformed")
        self.open_request()  # Protobuf checks ranges and Unicode.
        runs_pb2.Trial(id=self.trial_id, name=self.workspace)

    def open_request(self) -> runs_pb2.OpenTrialRequest:
        return runs_pb2.OpenTrialRequest(
            experiment=self.experiment,
            name=self.stem or self.trial,
            resume=runs_pb2.ResumePolicy.ValueType(self.resume_policy),
            request_id=self.open_request_id,
            folder=self.folder,
        )

    def bind(self, trial: runs_pb2.Trial) -> None:
        self.trial, self.tree = trial.name if self.stem else self.trial, trial.tree_name
        self.trial_created_us = trial.create_time.ToMicroseconds()
        self.trial_id = trial.id  # Set last: other threads read it as "the rest is set".

    def check_bound(self, trial: runs_pb2.Trial) -> None:
        """Raise `NotFound` unless the server's trial of this id is the one that was opened."""
        if trial.create_time.ToMicroseconds() != self.trial_created_us:
            raise NotFound(
                f"{self.label} is not in the store, which has been restored from an earlier "
                "backup; open the trial again to create it afresh"
            )

    def is_for_store(self, store_id: str, address: str) -> bool:
        """Compare store ids if both are known, or else addresses if both are known."""
        if self.store_id and store_id:
            return self.store_id == store_id
        return not (self.address and address) or same_server(self.address, address)

    def is_same_trial(self, other: "Destination") -> bool:
        if not self.is_for_store(other.store_id, other.address):
            return False
        if self.trial_id and other.trial_id:
            return (self.trial_id, self.trial_created_us) == (
                other.trial_id,
                other.trial_created_us,
            )
        if self.experiment != other.experiment or not self._is_in_workspace_of(other):
            return False
        if self.open_request_id and self.open_request_id == other.open_request_id:
            return True
        unopened = [each for each in (self, other) if not each.trial_id]
        if any(each.resume_policy == runs_pb2.RESUME_POLICY_NEW for each in unopened):
            return False
        if any(each.folder for each in unopened):
            return self.folder == other.folder
        return self.trial == other.trial

    def _is_in_workspace_of(self, other: "Destination") -> bool:
        if self.workspace_identity and other.workspace_identity:
            return self.workspace_identity == other.workspace_identity
        return self.workspace == other.workspace

    def _key_of(self, name: str) -> str:
        return blake3(json.dumps([self.experiment, name]).encode()).hexdigest(8)
