PYTHON ?= python3
SHARED ?= ../shared
BIN := .venv/bin

.PHONY: demo test lint test-gpu benchmark benchmark-training

demo: .venv/installed
	$(BIN)/python recipes/demo.py

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-gpu: .venv/installed-dev
	$(BIN)/pytest -m gpu

benchmark: .venv/installed-dev outputs/corpus-100000.jsonl outputs/corpus-1000000.jsonl
	$(BIN)/python benchmarks/preparation.py outputs/corpus-100000.jsonl --large outputs/corpus-1000000.jsonl \
		--tokenizers HuggingFaceTB/SmolLM2-135M-Instruct $(SHARED)/tokenizers/qwen3

benchmark-training: .venv/installed-dev outputs/corpus-100000.jsonl
	$(BIN)/python benchmarks/training.py outputs/corpus-100000.jsonl $(ARGS)

outputs/corpus-%.jsonl:
	mkdir -p outputs
	$(PYTHON) $(SHARED)/bench/make_chat_corpus.py $* $@

.venv/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps nemo-automodel==0.7.0
	touch $@
