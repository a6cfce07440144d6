PYTHON ?= python3
BIN := .venv/bin
# Generated code refuses an older runtime than its generator's, so generate with the oldest that setup.cfg allows.
GENERATOR := grpcio-tools==1.67.1
PROTOC := .venv/protoc/bin/python -m grpc_tools.protoc -Ipsembed/psserver/wire=protos protos/*.proto
# Spark takes the Java that `make java` has linked into the environment.
WITH_JAVA := env -u JAVA_HOME PATH="$(CURDIR)/$(BIN):$$PATH"

# A test mostly waits for one thread of Spark, so two files run at once.
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: setup java demo cluster-demo pack test test-slow lint protos clean

setup: .venv/installed java .venv/warm

# Jobs work without it, only slower to start.
.venv/warm: .venv/installed | java
	$(BIN)/python -m compileall -q psembed pipeline psserver runs spark_jobs
	-$(WITH_JAVA) $(BIN)/psembed warm-up
	touch $@

java: .venv/installed
	@deploy/prerequisites.sh java "$(CURDIR)/.venv"

.venv/installed: setup.cfg
	@deploy/prerequisites.sh venv $(PYTHON)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/protoc/installed: | .venv/installed
	$(PYTHON) -m venv .venv/protoc
	.venv/protoc/bin/pip install --quiet $(GENERATOR)
	touch $@

demo: .venv/installed java
	$(WITH_JAVA) $(BIN)/python examples/demo.py out/demo
	@printf '\nTo explore it in a browser:\n  $(BIN)/psembed serve out/demo --catalogue out/demo/products.csv\n'

cluster-demo:
	deploy/cluster-demo.sh out/cluster-demo

pack:
	PYTHON=$(PYTHON) deploy/pack.sh dist/psembed-env.tar.gz

test: setup
	$(WITH_JAVA) $(BIN)/pytest $(IN_PARALLEL) -m "not slow and not exhaustive"

test-slow: setup
	$(WITH_JAVA) $(BIN)/pytest $(IN_PARALLEL) -m "slow and not exhaustive"

lint: .venv/installed .venv/protoc/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(PROTOC) --python_out=$$fresh --pyi_out=$$fresh && \
	  diff -r -x __init__.py -x __pycache__ $$fresh/psembed/psserver/wire psserver/wire || \
	  { echo "psserver/wire is out of date: run make protos"; exit 1; }

protos: .venv/protoc/installed
	$(PROTOC) --python_out=. --pyi_out=.

clean:
	find pipeline psserver runs spark_jobs -name __pycache__ -prune -exec rm -r {} +
