"""The RPCs of webhooks."""

import grpc

from tensorloft.proto.v1 import webhooks_pb2 as pb
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.webhooks.service import Webhook, Webhooks


class WebhookHandlers:
    """Decodes requests for `Webhooks`, and encodes its answers."""

    def __init__(self, webhooks: Webhooks) -> None:
        self._webhooks = webhooks

    def CreateWebhook(
        self, request: pb.CreateWebhookRequest, context: grpc.ServicerContext
    ) -> pb.CreateWebhookResponse:
        webhook, secret = self._webhooks.add(
            current_caller(),
            request.url,
            all_workspaces=request.all_workspaces,
            events=request.events,
            stall_s=request.stall_s,
            description=request.description,
            request_id=request.request_id,
        )
        return pb.CreateWebhookResponse(webhook=_encode(webhook), secret=secret)

    def ListWebhooks(
        self, request: pb.ListWebhooksRequest, context: grpc.ServicerContext
    ) -> pb.ListWebhooksResponse:
        page, token = self._webhooks.page(current_caller(), request.page_size, request.page_token)
        return pb.ListWebhooksResponse(webhooks=map(_encode, page), next_page_token=token)

    def TestWebhook(
        self, request: pb.TestWebhookRequest, context: grpc.ServicerContext
    ) -> pb.TestWebhookResponse:
        error = self._webhooks.test(current_caller(), request.webhook_id)
        return pb.TestWebhookResponse(error=error)

    def DeleteWebhook(
        self, request: pb.DeleteWebhookRequest, context: grpc.ServicerContext
    ) -> pb.DeleteWebhookResponse:
        self._webhooks.remove(current_caller(), request.webhook_id)
        return pb.DeleteWebhookResponse()


def _encode(webhook: Webhook) -> pb.Webhook:
    fields = {name: value for name, value in vars(webhook).items() if not name.endswith("_us")}
    message = pb.Webhook(**fields)
    message.create_time.FromMicroseconds(webhook.created_us)
    if webhook.tried_us:
        message.try_time.FromMicroseconds(webhook.tried_us)
    return message


def services(webhooks: Webhooks) -> list[RpcService]:
    return [RpcService(pb.DESCRIPTOR.services_by_name["WebhookService"], WebhookHandlers(webhooks))]
