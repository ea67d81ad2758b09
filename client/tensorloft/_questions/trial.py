"""Questions about a trial's checkpoints."""

from tensorloft._base import TrialBase
from tensorloft._trees.versions import Version, decode_version
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft.proto.v1.programs_pb2_grpc import ProgramServiceStub


class TrialQuestions(TrialBase):
    """Neither call has a deadline, since the server may have many checkpoints to read."""

    def last_finite(self) -> Version:
        """Return the newest version whose tensors have no NaN or infinity, or raise `NotFound`."""
        stub = self._loft._connection.stub(ProgramServiceStub)
        request = pb.GetLastFiniteRequest(trial_id=self.id)
        return decode_version(stub.GetLastFinite(request, timeout=None).version)

    def first_nonfinite(self) -> Version:
        """Return the oldest version with a NaN or an infinity in a tensor, or raise `NotFound`."""
        stub = self._loft._connection.stub(ProgramServiceStub)
        request = pb.GetFirstNonfiniteRequest(trial_id=self.id)
        return decode_version(stub.GetFirstNonfinite(request, timeout=None).version)
