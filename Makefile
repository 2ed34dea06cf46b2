# Each target builds the environment that it needs.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo results test lint format docs bench grid calibrate random-study coverage field-study clean

demo: $(VENV)/.installed
	$(BIN)/bayes solve specs/deconvolution.yaml

# Solves every example whose spec or data changed, or that did not end as expected. Those in pitfalls/ fail a check.
SOLVED := $(patsubst specs/%.yaml,results/%.done,$(wildcard specs/*.yaml specs/*/*.yaml))
results: $(SOLVED)

results/%.done: specs/%.yaml | $(VENV)/.installed
	@rm -f $@
	$(BIN)/bayes solve $< -o results/$* --resume --quiet --depfile results/$*.d; test $$? = $(if $(filter pitfalls/%,$*),3,0)
	@touch $@

-include $(SOLVED:.done=.d)

# Each test worker gets one BLAS thread, so that the workers do not oversubscribe the cores.
# Many tests start a process, which would compile the package again wherever Python does not write bytecode.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q bayescli
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.installed
	$(BIN)/python -m bayescli.spec.reference docs/reference.md

# `make bench JOBS="dense curved"` runs a subset of the benchmarks.
bench: $(VENV)/.installed $(patsubst tests/benchmarks/peers/%.txt,.peers/%/.installed,$(wildcard tests/benchmarks/peers/*.txt))
	$(BIN)/python -m compileall -q bayescli
	cd tests && $(abspath $(BIN))/python -m benchmarks $(JOBS)

# `make grid SEED=7` and `make calibrate SEED=7` draw other problems.
SEED ?= 5
grid: $(VENV)/.installed
	cd tests && $(abspath $(BIN))/python -m benchmarks.grid $(SEED) 60

# Each study is also a target. `make -k calibrate` continues after one of them fails.
calibrate: random-study coverage field-study

random-study: $(VENV)/.installed
	cd tests && OPENBLAS_NUM_THREADS=1 $(abspath $(BIN))/python -m benchmarks.random_study $(SEED) --jobs 0

coverage: $(VENV)/.installed
	cd tests && $(abspath $(BIN))/python -m benchmarks.coverage

field-study: $(VENV)/.installed
	cd tests && $(abspath $(BIN))/python -m benchmarks.fields

clean:
	rm -rf $(VENV) .peers .*_cache .hypothesis dist

$(VENV)/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[all,dev]'
	touch $@

# Peers pin different versions of NumPy, so each has an environment of its own.
.peers/%/.installed: tests/benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@
