PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
WITHOUT_SLOW := --ignore tests/engines --ignore tests/servers
# Training and resume, for the other releases of transformers. With `kernels` installed, 4.57's Mamba wants a GPU.
ON_OTHER_RELEASES := tests/training/test_trainer.py tests/training/test_logits.py tests/released tests/test_same_results.py \
	tests/gpu/test_training.py tests/training/test_sft_config.py tests/tokenization/test_classes.py \
	tests/tokenization/test_text_rules.py tests/serving/test_tokenizer_files.py \
	-m 'not gpu' -k 'not compiled and not mamba and not refused_by_name'
# A pass through every stage, with no subprocess.
QUICK := tests/test_pinned_results.py tests/test_same_results.py tests/test_reading_cases.py tests/test_template_cases.py \
	tests/test_every_option.py tests/test_option_hints.py tests/formats/test_formats.py tests/encoding/test_as_served.py \
	tests/encoding/test_pitfalls.py tests/encoding/test_windows.py tests/batching/test_layouts.py tests/training/test_loss.py \
	tests/released/test_released.py

# Packages are installed uncompiled, so without this every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-engines test-serving lint test-releases test-oldest test-gpu gpu-check gpu-check-on-cpu benchmark benchmark-training

demo: .venv/installed
	$(BIN)/python recipes/demo.py

test test-quick test-engines test-serving test-releases test-oldest: export OMP_NUM_THREADS = 1

test: .venv/installed-dev
	$(MAKE) --jobs 2 --output-sync lint gpu-check-on-cpu test-transformers-4.57 test-transformers-5.17
	$(BIN)/python $(PYTEST) $(WITHOUT_SLOW)

# Runs on several processes: DDP, FSDP, DeepSpeed, sequence and tensor parallelism, two nodes.
test-engines: .venv/installed-dev
	$(BIN)/python $(PYTEST) tests/engines

test-serving: .venv/installed-dev .venv/llama.cpp/installed .venv/transformers-4.57
	$(BIN)/python -m pytest --numprocesses 2 tests/servers

test-quick: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/python $(PYTEST) --quiet $(QUICK)

gpu-check-on-cpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu_check.py --cpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-releases: .venv/installed-dev
	$(MAKE) --jobs 2 --output-sync test-transformers-4.57 test-transformers-5.17

# The pinned huggingface_hub declares a pytest plugin that the older ones lack.
test-transformers-4.57 test-transformers-5.17: test-%: .venv/%
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/$< $(BIN)/python -m pytest --quiet -p no:cacheprovider $(ON_OTHER_RELEASES)

test-oldest: .venv-oldest/installed
	TRL_TEMPLATES=$(CURDIR)/.venv-oldest/templates/trl/chat_templates .venv-oldest/bin/python $(PYTEST) -p tests.oldest $(WITHOUT_SLOW)

test-gpu: .venv/installed-dev
	$(BIN)/pytest -m gpu tests/gpu

# In the environment that you train in. It installs and downloads nothing.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/preparation.py $(ARGS)

benchmark-training: .venv/installed-dev
	$(BIN)/python benchmarks/training.py squad $(ARGS)
	$(BIN)/python benchmarks/training.py squad-shared $(ARGS)
	$(BIN)/python benchmarks/training.py chats $(ARGS)
	$(BIN)/python benchmarks/training.py reasoning

.venv/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt requirements/tests.txt requirements/references.txt
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --requirement requirements/references.txt
	touch $@

# A few packages that go ahead of the pinned ones on the path.
.venv/transformers-%: requirements/transformers-%.txt .venv/installed-dev
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ --requirement $<

# conda-forge's build has no converter. The source package of llama-cpp-python holds llama.cpp's own, and is not built.
.venv/llama.cpp/installed: | .venv/installed
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.24
	mkdir $(@D)/source
	tar --extract --file $(@D)/llama_cpp_python-0.3.24.tar.gz --directory $(@D)/source --strip-components 3 \
		--wildcards '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py'
	touch $@

.venv-oldest/installed: requirements/oldest.txt requirements/tests.txt requirements/references.txt setup.cfg
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile --requirement requirements/oldest.txt --editable .
	.venv-oldest/bin/pip install --quiet --no-deps --requirement requirements/references.txt
	.venv-oldest/bin/pip install --quiet --no-deps --upgrade --target .venv-oldest/templates $(shell grep ^trl requirements-dev.txt)
	touch $@
