"""`EmbeddingService`."""

import itertools
from collections.abc import Iterator
from typing import Final

import grpc

from tensorloft.proto.v1 import embeddings_pb2 as pb
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.runs.embeddings import Embedding, Embeddings

_FIELDS: Final = tuple(pb.Embedding.DESCRIPTOR.fields_by_name)


class EmbeddingHandlers:
    """Decodes the RPCs of `EmbeddingService`, whose rules are in `Embeddings`."""

    def __init__(self, embeddings: Embeddings) -> None:
        self._embeddings = embeddings

    def ListEmbeddings(
        self, request: pb.ListEmbeddingsRequest, context: grpc.ServicerContext
    ) -> pb.ListEmbeddingsResponse:
        found, token = self._embeddings.page(
            current_caller(), request.trial_id, request.page_size, request.page_token
        )
        encoded = [pb.Embedding(**{name: getattr(e, name) for name in _FIELDS}) for e in found]
        return pb.ListEmbeddingsResponse(embeddings=encoded, next_page_token=token)

    def PutEmbedding(
        self, requests: Iterator[pb.PutEmbeddingRequest], context: grpc.ServicerContext
    ) -> pb.PutEmbeddingResponse:
        first = next(requests, pb.PutEmbeddingRequest())
        new = Embedding(
            first.trial_id, **{name: getattr(first.embedding, name) for name in _FIELDS}
        )
        parts = (
            (file, getattr(request, file))
            for request in itertools.chain([first], requests)
            if (file := request.WhichOneof("file"))
        )
        self._embeddings.put(current_caller(), new, parts)
        return pb.PutEmbeddingResponse()


def service(embeddings: Embeddings) -> RpcService:
    descriptor = pb.DESCRIPTOR.services_by_name["EmbeddingService"]
    return RpcService(descriptor, EmbeddingHandlers(embeddings))
