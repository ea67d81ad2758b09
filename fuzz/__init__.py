"""Coverage-guided fuzzing of the parsers, with atheris: `python -m fuzz [TARGET...]`.

A target is a module of this package with `seeds()`, which returns well-formed inputs, and
`check(data)`, which raises only if the parser crashed or gave a wrong result. Refusing the input
with `InvalidInput`, or a block with `CorruptData`, is correct. The tests also run every target on
mutations of its seeds.
"""

TARGETS = ("manifest", "safetensors", "gguf", "npy", "events", "programs", "expressions", "patches")
