PYTHON ?= python3
BIN := .venv/bin
# Generated code refuses an older runtime than its generator's, so generate with the oldest that setup.cfg allows.
GENERATOR := grpcio-tools==1.67.1
PROTOC := .venv/protoc/bin/python -m grpc_tools.protoc -Ipsembed/psserver/wire=protos protos/*.proto

.PHONY: setup java demo cluster-demo pack test lint protos clean

setup: java .venv/installed

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || { \
	  echo "Spark needs Java 17 or later. Install it with one of these, then run make again:"; \
	  echo "  sudo apt-get install default-jre-headless   # Debian, Ubuntu"; \
	  echo "  brew install openjdk@17                     # macOS"; exit 1; }

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/protoc/installed:
	$(PYTHON) -m venv .venv/protoc
	.venv/protoc/bin/pip install --quiet $(GENERATOR)
	touch $@

demo: setup
	$(BIN)/python examples/demo.py out/demo

cluster-demo:
	deploy/cluster-demo.sh out/cluster-demo

pack:
	PYTHON=$(PYTHON) deploy/pack.sh dist/psembed-env.tar.gz

test: setup
	$(BIN)/pytest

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
	find learning pipeline psserver spark_jobs -name __pycache__ -prune -exec rm -r {} +
