"""A workspace with one of everything, for the tests that walk every RPC and route."""

import enum
import functools
import urllib.request
import uuid

import numpy as np

from tensorloft.proto.v1 import trees_pb2, trees_pb2_grpc, uploads_pb2, uploads_pb2_grpc
from tests.support.people import new_person


class Needs(enum.IntEnum):
    """The least that a call must come with."""

    NOTHING = enum.auto()
    LOGIN = enum.auto()
    VIEWER = enum.auto()
    EDITOR = enum.auto()
    ADMIN = enum.auto()
    SERVER_ADMIN = enum.auto()


class Team:
    """Every name, and the bytes of its tensor, hold `name`. The editor owns the board."""

    def __init__(self, server):
        self.name = name = f"secret-{uuid.uuid4().hex[:12]}"
        self._server = server
        self.admin = server.connect(workspace=name)
        with server.connect() as admin:
            self.workspace_id = admin.access.add_workspace(name).id
        people = {
            role: new_person(server, name=f"{name}-{role.name}", roles={name: role.name})
            for role in (Needs.VIEWER, Needs.EDITOR, Needs.ADMIN)
        }
        self.tokens = {role: person.token for role, person in people.items()}
        self.tokens |= {Needs.LOGIN: people[Needs.EDITOR].token, Needs.SERVER_ADMIN: server.token}
        self.editor_name = people[Needs.EDITOR].name

        with server.connect(token=self.tokens[Needs.EDITOR], workspace=name) as editor:
            with editor.trial(name, name) as trial:
                print(name)
                trial.log({name: 1.0}, step=1)
                trial.log_text(name, name, step=1)
                trial.log_image("picture", b"GIF89a" + name.encode(), step=1, caption=name)
                trial.save({name: np.frombuffer(name.encode(), np.uint8)}, step=1)
                trial.save({name: np.array(np.nan)}, step=2)
            self.attempt_key = trial._launch.attempt_key
            self.editor_id = editor.access.whoami().id
            self.trial_id, self.tree, self.ref = trial.id, f"{name}/{name}", f"{name}/{name}@1"
            trees = editor._session.connection.stub(trees_pb2_grpc.TreeServiceStub)
            trees.SetAlias(trees_pb2.SetAliasRequest(ref=self.tree, alias=name))
            self.experiment_id = editor.experiment(name).id
            self.board_id = editor.boards.launch([self.experiment_id], wait=False).id
            self.share = editor.boards.share(self.board_id)
            self.token_id = editor.access.create_token(name).token.id
            self.upload_id = trees.PlanSave(trees_pb2.PlanSaveRequest()).upload_id
            plan = list(trees.PlanLoad(trees_pb2.PlanLoadRequest(ref=self.ref)))
        self.manifest = b"".join(part.manifest for part in plan)
        self.blob = next(blob for part in plan for blob in part.pieces.new_blobs)

    @functools.cached_property
    def staged(self):
        """The ticket of the editor's unfinished blob, which holds b"x"."""
        with self._server.connect(token=self.tokens[Needs.EDITOR], workspace=self.name) as editor:
            uploads = editor._session.connection.stub(uploads_pb2_grpc.UploadServiceStub)
            blob = uploads.BeginBlob(uploads_pb2.BeginBlobRequest(**self.new_blob()))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(blob.urls[0], b"x", method="PUT")).close()
        return blob.ticket

    @property
    def webhook_url(self):
        return f"{self._server.http}/no-receiver/{self.workspace_id}"

    @functools.cached_property
    def webhook_id(self):
        return self.admin.webhooks.add(f"{self.webhook_url}/made", description=self.name).id

    def new_blob(self):
        lane = uploads_pb2.WRITE_LANE_HTTP
        return {"upload_id": self.upload_id, "lane": lane, "size_bytes": 1, "part_bytes": 8 << 20}

    def shows_in(self, data):
        return self.name.encode() in data or self.board_id.encode() in data

    def state(self):
        """What a refused call must leave as it was."""
        admin = self.admin
        deeds = admin.access.audit(workspace=self.name) + admin.access.audit(target=self.name)
        return (
            admin.experiments(),
            admin.series(self.name),
            admin.version(f"{self.tree}@{self.name}").ref,
            admin.scalars(self.name, self.name, self.name).steps.tolist(),
            [(each.ref, each.trial_id) for each in admin.trees() + admin.versions(self.tree)],
            [(each.id, each.exit_status) for each in admin.boards.list()],
            admin.boards.shares(self.board_id),
            [line for line in admin.boards.logs(self.board_id) if "priority" in line.text],
            admin.access.members(),
            admin.access.tokens(self.editor_name),
            [each for each in deeds if each.user != "admin"],  # Who only sets a test up.
        )

    def close(self):
        self.admin.close()
