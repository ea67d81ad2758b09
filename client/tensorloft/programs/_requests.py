"""A request to run a program, checked: the main function, and an argument for each parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorloft._core.errors import InvalidInput
from tensorloft._values.structure.paths import format_keys
from tensorloft.programs._nodes import Function, names
from tensorloft.programs._values import decode_value, refs_in
from tensorloft.programs._wire import decode_program
from tensorloft.proto.v1.programs_pb2 import ProgramInput, RunProgramRequest


class Argument(NamedTuple):
    """What a request gives for one parameter."""

    value: Any
    """With a `Ref` for each stored tree. For a batch, a list with a value for each member."""
    is_batch: bool


@dataclass(frozen=True)
class Call:
    """A main function with its arguments, and the size of the batch if there is one."""

    main: Function
    arguments: Sequence[Argument]
    batch_size: int | None

    def arguments_of(self, member: int) -> list[Any]:
        return [each.value[member] if each.is_batch else each.value for each in self.arguments]


def decode_call(request: RunProgramRequest) -> Call:
    """Check an untrusted request, apart from its refs, or raise `InvalidInput`."""
    main = decode_program(request.program).main_function()
    parameters, given = list(names(main.vars_in)), [each.name for each in request.inputs]
    if sorted(parameters) != sorted(given):
        raise InvalidInput(
            f"{main.name} takes {format_keys(parameters)}, but the inputs are "
            f"{format_keys(given)}; pass one input for each parameter"
        )
    arguments = {each.name: _decode_input(each) for each in request.inputs}
    sizes = {len(each.value) for each in arguments.values() if each.is_batch}
    if len(sizes) > 1:
        raise InvalidInput(
            f"the batches have {min(sizes)} and {max(sizes)} members; make them the same length"
        )
    call = Call(main, [arguments[name] for name in parameters], min(sizes, default=None))
    if request.map_leaves:
        members = range(1 if call.batch_size is None else call.batch_size)
        if not all(any(refs_in(call.arguments_of(member))) for member in members):
            raise InvalidInput("map_leaves needs a stored tree among the inputs; pass a ref")
    return call


def _decode_input(message: ProgramInput) -> Argument:
    try:
        if message.HasField("batch"):
            return Argument([decode_value(each, True) for each in message.batch.items], True)
        return Argument(decode_value(message.value, True), False)
    except InvalidInput as error:
        raise type(error)(f"the input {message.name[:80]!r} is malformed: {error}") from None
