# `make run` and `make test` need only Python 3.11 or later and make. `make help` lists the rest.

VENV ?= .venv
PYTHON ?= $(or $(shell for each in python3 python3.13 python3.12 python3.11 python3.14 python; do \
	$$each -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$each && break; done),$(error Python 3.11 or later is needed; name one with PYTHON=))
# Docker comes last, as its command is often there with no engine behind it.
ENGINE ?= $(or $(notdir $(shell command -v podman || command -v buildah || command -v docker)),\
	$(error Docker, Podman or Buildah is needed; name one with ENGINE=))
IMAGE ?= tensorloft

BIN := $(abspath $(VENV))/bin
UV := "$(BIN)/uv" --quiet
PINNED := $(UV) pip install --require-hashes --no-deps
CODEGEN := .tools/codegen
DETERMINED := .tools/determined
FLOOR := .tools/floor
INTEGRATIONS := dcp lightning orbax transformers
# The last of these opens the catalog itself, which takes the server's dependencies.
CLIENT_TESTS := tests/client tests/server/trees --ignore tests/server/trees/test_large_leaves.py
# A file's tests share servers, so they stay on one worker. tests/support/schedule.py orders files.
EVERY_CORE := --numprocesses logical --maxprocesses 8 --dist loadfile --no-loadscope-reorder
PYTEST := OMP_NUM_THREADS=1 "$(BIN)/pytest" $(EVERY_CORE)
RELEASED_PROTOS := proto/released.binpb
GROUPS := bootstrap test lint peers bench fuzz
COMPILE := $(UV) pip compile --universal --python-version 3.11 --no-header --no-annotate \
	--excludes requirements/unpinned.txt

export PATH := $(BIN):$(CURDIR)/.tools/programs/bin:$(PATH)
export UV_SYSTEM_CERTS ?= 1
# uv leaves compiling to the first import; were that not kept, every start would take seconds.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.NOTPARALLEL:
.PHONY: help install run image test test-slow lint format stubs reference pins bench soak fuzz peers programs floor floor-integrations release

help: ## List these targets. ARGS="..." goes to the command that a target runs.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-15s %s\n", $$1, $$2 }' Makefile

install: $(VENV)/.tensorloft ## Set up the server and the `tensorloft` command in .venv.

run: install ## Serve a demo.
	@"$(BIN)/tensorloft" serve --demo $(ARGS)

# The default format of Podman and Buildah would drop the health check.
image: ## Build the container image; ENGINE=docker, podman or buildah chooses the builder.
	$(ENGINE) build $(if $(findstring docker,$(ENGINE)),,--format docker) --tag $(IMAGE) $(ARGS) .

test: install $(VENV)/.test $(VENV)/.oracle ## Run the tests on every core; ARGS=-n0 uses one.
	$(PYTEST) -m "not slow and not soak" $(ARGS)

test-slow: install $(VENV)/.test $(VENV)/.oracle ## Run the sweeps, the frameworks' jobs, and the deployment tests.
	$(PYTEST) -m "slow and not soak" $(ARGS)

soak: install $(VENV)/.test ## Run the long tests, and without ARGS fuzz each parser for ten minutes.
	"$(BIN)/pytest" -m soak --timeout 7200 $(ARGS)
	$(if $(ARGS),,$(MAKE) fuzz ARGS="--seconds 600 --jobs 2")

fuzz: peers $(VENV)/.fuzz ## Fuzz the parsers.
	"$(BIN)/python" -m fuzz $(ARGS)

bench: peers ## Measure Tensorloft beside its peers.
	@$(MAKE) --silent $(VENV)/.bench || echo "ZipNN could not be built, so its rows will not run."
	"$(BIN)/python" -m benchmarks $(ARGS)

lint: install $(VENV)/.test $(VENV)/.lint $(CODEGEN)/.ready ## Run the static checks; needs buf.
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	$(CODEGEN)/bin/python scripts/generate_stubs.py --check
	"$(BIN)/python" scripts/generate_reference.py --check
	env buf lint
	env buf breaking --against $(RELEASED_PROTOS)

format: $(VENV)/.lint ## Format the code and sort its imports.
	"$(BIN)/ruff" check --select I --fix
	"$(BIN)/ruff" format

stubs: $(CODEGEN)/.ready ## Generate tensorloft.proto from proto/.
	$(CODEGEN)/bin/python scripts/generate_stubs.py

reference: install ## Generate the reference in docs/ from the docstrings.
	"$(BIN)/python" scripts/generate_reference.py

release: install $(VENV)/.test ## Record the interface and a store, which later releases must keep.
	env buf breaking --against $(RELEASED_PROTOS)
	"$(BIN)/python" -m tests.promises.interface
	"$(BIN)/python" -m tests.promises.freezing
	env buf build --exclude-source-info --output $(RELEASED_PROTOS)

# torch goes through pip, unhashed, so that a machine can offer its own build of that version.
peers: install $(VENV)/.test $(VENV)/.peers $(DETERMINED)/.ready ## Add torch and the other peers.
	ln -sf "$(CURDIR)/$(DETERMINED)/bin/det" "$(BIN)/det"
	"$(BIN)/python" -m pip install --quiet --no-compile torch==2.13.0

programs: ## Add the programs that lint and deployment tests use; needs micromamba.
	micromamba create --quiet --yes --override-channels --channel conda-forge \
		--prefix "$(CURDIR)/.tools/programs" --file requirements/programs.txt

floor: install $(VENV)/.test ## Test a client with the oldest dependencies allowed, on a new server.
	$(UV) venv --clear --python "$(BIN)/python" $(FLOOR)
	$(COMPILE) --resolution lowest-direct --no-deps pyproject.toml -o $(FLOOR)/oldest.txt
	$(UV) pip install --python $(FLOOR) -c $(FLOOR)/oldest.txt --editable '.[gguf]' --group floor
	TEST_SERVER_PYTHON="$(BIN)/python" $(FLOOR)/bin/pytest $(or $(ARGS),$(CLIENT_TESTS))
	$(if $(ARGS),,$(MAKE) floor-integrations)

# Apart from `floor`, as PyTorch's build from PyPI is a download of gigabytes.
floor-integrations: install $(VENV)/.test ## Test the integrations on their oldest frameworks.
	$(UV) venv --clear --python "$(BIN)/python" $(FLOOR)
	$(UV) pip compile --resolution lowest-direct --no-deps pyproject.toml \
		$(INTEGRATIONS:%=--extra %) -o $(FLOOR)/oldest.txt
	$(UV) pip install --python $(FLOOR) -r $(FLOOR)/oldest.txt --editable . --group floor \
		peft omegaconf 'jsonargparse[signatures]'
	TEST_SERVER_PYTHON="$(BIN)/python" $(FLOOR)/bin/pytest tests/client/integrations $(ARGS)

# One resolution constrains every file, so that any of them can be installed together.
pins: $(VENV)/.bootstrap ## Bring requirements/ up to date with pyproject.toml; ARGS=-U upgrades.
	cat $(GROUPS:%=requirements/%.txt) requirements/server.txt > "$(VENV)/all.txt"
	$(COMPILE) pyproject.toml --extra server $(GROUPS:%=--group %) $(ARGS) -o "$(VENV)/all.txt"
	$(COMPILE) --generate-hashes -c "$(VENV)/all.txt" pyproject.toml --extra server \
		-o requirements/server.txt
	for group in $(GROUPS); do \
		$(COMPILE) --generate-hashes -c "$(VENV)/all.txt" --group $$group \
			-o requirements/$$group.txt || exit; done
	$(COMPILE) --generate-hashes --group oracle --no-deps -o requirements/oracle.txt
	$(COMPILE) --generate-hashes --group codegen $(ARGS) -o requirements/codegen.txt
	$(COMPILE) --generate-hashes --group determined -o requirements/determined.txt

$(VENV)/.bootstrap: requirements/bootstrap.txt
	@echo "Setting up $(VENV), which is done once."
	@test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	@"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --require-hashes -r $<
	@touch $@

$(addprefix $(VENV)/.,server test oracle lint peers bench fuzz): $(VENV)/.%: requirements/%.txt $(VENV)/.bootstrap
	@$(PINNED) --python "$(BIN)/python" -r $<
	@touch $@

$(VENV)/.tensorloft: pyproject.toml $(VENV)/.server
	@$(UV) pip install --python "$(BIN)/python" --no-deps --no-build-isolation --editable .
	@"$(BIN)/python" -c 'import tensorloft_server.serve.main'
	@touch $@

# These are old releases, which need dependencies of their own and have no wheels for new Pythons.
$(CODEGEN)/.ready $(DETERMINED)/.ready: .tools/%/.ready: requirements/%.txt $(VENV)/.bootstrap
	@$(UV) venv --clear --python '>=3.11,<3.14' $(@D)
	@$(PINNED) --python $(@D) -r $<
	@touch $@
