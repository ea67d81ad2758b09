"""Prints what TensorFlow Probability finds in the nodes described on standard input.

It is a script, since TFP imports only with stand-ins for TensorFlow, which must not leak.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path


def build(nodes, description):
    """Make a node from `[kind, field...]`, with the classes of the module `nodes`."""
    kind, *fields = description
    elsewhere = nodes.Block([nodes.PopOp(["never_followed"])], nodes.halt_op())
    graph = nodes.ControlFlowGraph([elsewhere])
    callee = nodes.Function(graph=graph, vars_in=["p"], vars_out=["q"], type_inference=None)
    match kind:
        case "prim":
            return nodes.PrimOp(
                vars_in=fields[0], vars_out=fields[1], function=abs, skip_push_mask={"masked"}
            )
        case "call":
            return nodes.FunctionCallOp(function=callee, vars_in=fields[0], vars_out=fields[1])
        case "pop":
            return nodes.PopOp(vars=fields[0])
        case "branch":
            return nodes.BranchOp(cond_var=fields[0], true_block=elsewhere, false_block=None)
        case "goto":
            return nodes.GotoOp(block=elsewhere)
        case "halt":
            return nodes.halt_op()
        case "function":
            return callee
        case "program":
            return nodes.Program(graph, [callee], {}, ["p"], ["q"])
        case "other":
            return {"none": None, "string": "x", "set": {"x"}}[fields[0]]
    parts = [build(nodes, each) for each in fields]
    match kind:
        case "block":
            return nodes.Block(instructions=parts[0], terminator=parts[1])
        case "graph":
            return nodes.ControlFlowGraph(blocks=parts)
    return {"list": list, "tuple": tuple}[kind](parts)


def referenced(nodes, description):
    try:
        found = nodes.extract_referenced_variables(build(nodes, description))
    except ValueError:
        return "ValueError"
    assert type(found) is set
    return sorted(found)


def import_instructions():
    for name in "tensorflow", "tensorflow.compat", "tensorflow.compat.v2":
        sys.modules[name] = types.ModuleType(name)
    package = Path(importlib.util.find_spec("tensorflow_probability").origin).parent
    path = package / "python/experimental/auto_batching/instructions.py"
    spec = importlib.util.spec_from_file_location("instructions", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    instructions = import_instructions()
    for line in sys.stdin:
        print(json.dumps(referenced(instructions, json.loads(line))), flush=True)
