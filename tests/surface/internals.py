"""All that these tests know of the product's Python names, for what no command can show."""

from unittest import mock

import msgspec
from starlette.applications import Starlette

from lockstep.cli import main as cli
from lockstep.cli.arguments import build_parser
from lockstep.collectives.order import Kind, Phase, Tag
from lockstep.config import FrontendConfig, Keys, RankArgs
from lockstep.frontend.anthropic.schema import MessagesRequest
from lockstep.frontend.control.routes import ControlRoutes
from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.app import build_app
from lockstep.frontend.openai.responses.schema import ResponsesRequest
from lockstep.frontend.openai.schema import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from lockstep.frontend.openai.token_ids import TokenRequest
from lockstep.frontend.protocol.parameters import ParameterParser
from lockstep.monitor.probes import ROUTES
from lockstep.ranks.crosscheck.blame import Part
from lockstep.ranks.crosscheck.verdict import Fault
from lockstep.ranks.tracing.progress import Progress, RankState
from lockstep.scheduler.request import ErrorCode, Failure

CONTROLS = ControlRoutes(mock.Mock(), mock.Mock()).table
REQUEST_TYPES = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
    "/inference/v1/generate": TokenRequest,
    **{path: route.body_type for path, route in CONTROLS.items()},
}


def parser():
    return build_parser()


def run_command(words):
    """Run a command in this process, and return its exit status."""
    parser = build_parser()
    with mock.patch.object(cli.logs, "configure"):
        return cli._run(parser, parser.parse_args(words))


def configuration(words):
    """Return what a command would start its rank, or its launcher, with. Nothing is started."""
    with mock.patch.object(cli, "start_rank") as start, mock.patch.object(cli, "_launch", start):
        run_command(words)
    arguments = start.call_args.args
    # The job has all that the rank is given, apart from its options.
    return msgspec.to_builtins([a.options if isinstance(a, RankArgs) else a for a in arguments])


def application(api_keys):
    """Return the HTTP application with no ranks behind it."""
    return build_app(
        mock.Mock(config=FrontendConfig(["m"]), controls=CONTROLS), Keys.numbered(api_keys)
    )


def routes():
    (app,) = (part for part in vars(application([])).values() if isinstance(part, Starlette))
    return app.routes


def probe_routes():
    return [route.decode() for route in ROUTES]


def parse_strictly(route, fields):
    """Raises ApiError if a server with --strict-parameters refuses these fields' names or types."""
    ParameterParser({}, strict=True).parse(fields, REQUEST_TYPES[route])


def engine_errors():
    """Return the HTTP status and the body of each failure that the ranks can report."""
    errors = [ApiError.from_failure(Failure(code, "why")) for code in ErrorCode]
    return [(error.status, error.body()) for error in errors]


def collective_texts(step, size):
    return {str(Tag(step, phase, kind, size)) for phase in Phase for kind in Kind}


def position_texts(step):
    return {str(Progress(state, step=step)) for state in RankState}


def fault_texts():
    return {fault.name.lower() for fault in Fault}


def part_texts():
    return {part.value for part in Part}
