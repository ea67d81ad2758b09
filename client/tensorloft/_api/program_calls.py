"""A function and its inputs, as the request that runs them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft._core.names import utf8
from tensorloft._core.refs import tree_name
from tensorloft._transport.connection import new_request_id
from tensorloft._values.versions import Version, ref_text
from tensorloft.programs import Function, Program, compile_program, encode_program
from tensorloft.programs._values import Ref, encode_value
from tensorloft.proto.v1 import programs_pb2 as pb


@dataclass(frozen=True, init=False)
class Batch:
    """Marks an input of `Loft.compute` as a batch: the function runs once for each member.

    A plain list, by contrast, is passed to the function as one value.
    """

    members: tuple[Any, ...]

    def __init__(self, members: Iterable[Any]) -> None:
        if isinstance(members, str | bytes | Mapping) or not isinstance(members, Iterable):
            raise InvalidInput(f"a Batch takes a list of inputs, not a {type(members).__name__}")
        object.__setattr__(self, "members", tuple(members))


def encode_call(
    function_or_expression: Callable[..., Any] | str | Program | Function,
    inputs: Mapping[str, Any],
    save_as: str | None,
    map_leaves: bool,
) -> pb.RunProgramRequest:
    if not isinstance(inputs, Mapping):
        raise InvalidInput('inputs must be a dict by parameter name, such as {"a": "model@1"}')
    request = pb.RunProgramRequest(
        inputs=[_encode_input(name, value) for name, value in inputs.items()],
        map_leaves=bool(map_leaves),
        save_as="" if save_as is None else tree_name(save_as),
        request_id=new_request_id(),
    )
    program = function_or_expression
    if not isinstance(program, Program | Function):
        program = compile_program(program, list(inputs))
    request.program.CopyFrom(encode_program(program))
    for name, default in _defaults(function_or_expression).items():
        if name not in inputs:
            request.inputs.add(name=name, value=encode_value(default))
    return request


def _defaults(function: object) -> dict[str, object]:
    if not isinstance(function, FunctionType):
        return {}
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _encode_input(name: str, value: object) -> pb.ProgramInput:
    utf8(name, "an input's name")
    try:
        if isinstance(value, Batch):
            members = [encode_value(_with_refs(member)) for member in value.members]
            return pb.ProgramInput(name=name, batch=pb.ProgramValues(items=members))
        return pb.ProgramInput(name=name, value=encode_value(_with_refs(value)))
    except RecursionError:
        raise InvalidInput(f"the input {name!r} is nested too deeply") from None
    except InvalidInput as error:
        raise type(error)(f"the input {name!r} cannot be sent: {error}") from None


def _with_refs(value: object) -> object:
    match value:
        case str() | Version():
            return Ref(ref_text(value))
        case list():
            return [_with_refs(item) for item in value]
        case tuple():
            return tuple(_with_refs(item) for item in value)
        case dict():
            return {key: _with_refs(item) for key, item in value.items()}
    return value
