"""`RunService`."""

import itertools
from collections.abc import Iterator

from grpc import ServicerContext as Context

from tensorloft._core.errors import InvalidInput
from tensorloft._values.hparams import encode_hparams
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.runs import wire
from tensorloft_server.runs.service import Runs, Trial


class RunHandlers:
    """Messages in, messages out. The rules are in `Runs`."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    def OpenExperiment(
        self, request: pb.OpenExperimentRequest, context: Context
    ) -> pb.OpenExperimentResponse:
        found = self._runs.open_experiment(current_caller(), request.name, request.folder)
        return pb.OpenExperimentResponse(experiment=wire.encode_experiment(found))

    def OpenTrial(self, request: pb.OpenTrialRequest, context: Context) -> pb.OpenTrialResponse:
        resume = wire.decode_resume_policy(request.resume)
        names = request.experiment, request.name
        found, created, warnings = self._runs.open_trial(
            current_caller(), *names, resume, request.request_id, request.folder, request.begin_time
        )
        return pb.OpenTrialResponse(trial=self._with_url(found), created=created, warnings=warnings)

    def GetTrial(self, request: pb.GetTrialRequest, context: Context) -> pb.GetTrialResponse:
        found = (
            self._runs.trial(current_caller(), request.trial_id)
            if request.trial_id
            else self._runs.trial_named(current_caller(), request.experiment, request.name)
        )
        message = self._with_url(found)
        if request.with_hparams:
            message.MergeFrom(pb.Trial(hparams=encode_hparams(self._runs.hparams_of(found))))
        return pb.GetTrialResponse(trial=message)

    def ReportAttempt(
        self, request: pb.ReportAttemptRequest, context: Context
    ) -> pb.ReportAttemptResponse:
        self._runs.report_attempt(current_caller(), wire.decode_report(request))
        return pb.ReportAttemptResponse()

    def ListAttempts(
        self, request: pb.ListAttemptsRequest, context: Context
    ) -> pb.ListAttemptsResponse:
        page, token = self._runs.list_attempts(
            current_caller(), request.trial_id, request.page_size, request.page_token
        )
        causes = self._runs.causes_of(page)
        encoded = [wire.encode_attempt(each, causes.get(each.attempt.id)) for each in page]
        return pb.ListAttemptsResponse(attempts=encoded, next_page_token=token)

    def GetExperiment(
        self, request: pb.GetExperimentRequest, context: Context
    ) -> pb.GetExperimentResponse:
        found = self._runs.experiment_named(current_caller(), request.name)
        return pb.GetExperimentResponse(experiment=wire.encode_experiment(found))

    def ListExperiments(
        self, request: pb.ListExperimentsRequest, context: Context
    ) -> pb.ListExperimentsResponse:
        page, token = self._runs.list_experiments(
            current_caller(), request.page_size, request.page_token
        )
        return pb.ListExperimentsResponse(
            experiments=map(wire.encode_experiment, page), next_page_token=token
        )

    def ListTrials(self, request: pb.ListTrialsRequest, context: Context) -> pb.ListTrialsResponse:
        page, token = self._runs.list_trials(
            current_caller(),
            request.experiment,
            request.trial,
            request.page_size,
            request.page_token,
        )
        return pb.ListTrialsResponse(trials=map(wire.encode_trial, page), next_page_token=token)

    def RenameExperiment(
        self, request: pb.RenameExperimentRequest, context: Context
    ) -> pb.RenameExperimentResponse:
        renamed = self._runs.rename_experiment(
            current_caller(), request.experiment_id, request.name
        )
        return pb.RenameExperimentResponse(experiment=wire.encode_experiment(renamed))

    def RenameTrial(
        self, request: pb.RenameTrialRequest, context: Context
    ) -> pb.RenameTrialResponse:
        renamed = self._runs.rename_trial(current_caller(), request.trial_id, request.name)
        return pb.RenameTrialResponse(trial=wire.encode_trial(renamed))

    def AnnotateTrial(
        self, request: pb.AnnotateTrialRequest, context: Context
    ) -> pb.AnnotateTrialResponse:
        annotation = wire.decode_annotation(request.annotation)
        changed = self._runs.annotate_trial(current_caller(), request.trial_id, annotation)
        return pb.AnnotateTrialResponse(trial=wire.encode_trial(changed))

    def DeleteExperiment(
        self, request: pb.DeleteExperimentRequest, context: Context
    ) -> pb.DeleteExperimentResponse:
        self._runs.delete_experiment(current_caller(), request.experiment_id, request.checkpoints)
        return pb.DeleteExperimentResponse()

    def DeleteTrial(
        self, request: pb.DeleteTrialRequest, context: Context
    ) -> pb.DeleteTrialResponse:
        self._runs.delete_trial(current_caller(), request.trial_id, request.checkpoints)
        return pb.DeleteTrialResponse()

    def Log(self, request: pb.LogRequest, context: Context) -> pb.LogResponse:
        logged = wire.decode_batch(request)
        if logged.cursor is not None:
            sequence, cursor = self._runs.log_with_cursor(current_caller(), logged)
            return pb.LogResponse(sequence=sequence, cursor=cursor)
        sequence, warnings = self._runs.log(current_caller(), logged)
        return pb.LogResponse(sequence=sequence, warnings=warnings)

    def ListEventFiles(
        self, request: pb.ListEventFilesRequest, context: Context
    ) -> pb.ListEventFilesResponse:
        page, token = self._runs.files.list(
            current_caller(),
            request.experiment_id,
            request.trial_id,
            request.page_size,
            request.page_token,
        )
        return pb.ListEventFilesResponse(files=map(wire.encode_file, page), next_page_token=token)

    def AppendEvents(
        self, requests: Iterator[pb.AppendEventsRequest], context: Context
    ) -> pb.AppendEventsResponse:
        if (first := next(requests, None)) is None:
            raise InvalidInput("the stream is empty; send a message that names the trial and file")
        pieces = (request.data for request in itertools.chain([first], requests))
        file, end = self._runs.files.append(
            current_caller(), first.trial_id, first.name, first.generation, first.offset, pieces
        )
        return pb.AppendEventsResponse(
            file=wire.encode_file(file), unreadable_end=wire.encode_damage(end) if end else None
        )

    def ListSeries(self, request: pb.ListSeriesRequest, context: Context) -> pb.ListSeriesResponse:
        page, token = self._runs.list_series(
            current_caller(),
            request.experiment,
            request.trial,
            request.page_size,
            request.page_token,
            request.count_hidden,
            request.only_hidden,
        )
        return pb.ListSeriesResponse(
            series=[pb.Series(**vars(each)) for each in page], next_page_token=token
        )

    def ReadScalars(
        self, request: pb.ReadScalarsRequest, context: Context
    ) -> pb.ReadScalarsResponse:
        query = wire.decode_query(request, request.raw, request.samples)
        place, tags = (current_caller(), request.experiment, request.trial), request.more_tags
        points, token = self._runs.read_scalars(*place, request.tag, query)
        response = pb.ReadScalarsResponse(
            points=wire.encode_points(request.tag, points), next_page_token=token
        )
        if tags and not token:
            more = self._runs.read_more_scalars(*place, tags, query, len(points))
            response.more_points.extend(map(wire.encode_points, tags, more))
        return response

    def ReadMedia(self, request: pb.ReadMediaRequest, context: Context) -> pb.ReadMediaResponse:
        place = request.experiment, request.trial, request.tag, request.plugin
        page, token = self._runs.read_media(current_caller(), *place, wire.decode_query(request))
        return pb.ReadMediaResponse(points=page, next_page_token=token)

    def SummarizeTrials(
        self, request: pb.SummarizeTrialsRequest, context: Context
    ) -> pb.SummarizeTrialsResponse:
        page, token = self._runs.summarize(
            current_caller(),
            None if request.all_experiments else request.experiment,
            request.tags,
            request.page_size,
            request.page_token,
            where=request.where,
            order_by=request.order_by,
        )
        return pb.SummarizeTrialsResponse(
            summaries=map(wire.encode_summary, page), next_page_token=token
        )

    def _with_url(self, trial: Trial) -> pb.Trial:
        message = wire.encode_trial(trial)
        message.url = self._runs.url_of(trial)
        return message


def services(runs: Runs) -> list[RpcService]:
    return [RpcService(pb.DESCRIPTOR.services_by_name["RunService"], RunHandlers(runs))]
