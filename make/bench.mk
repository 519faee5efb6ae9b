BENCH_BIN := .venv-bench/bin
CORPUS ?=
SECTIONS ?=

.PHONY: bench bench-isolation bench-chart bench-lock

.venv-bench/.installed: pyproject.toml benchmarks/speed/requirements.txt
	$(PYTHON) -m venv .venv-bench
	$(BENCH_BIN)/pip install --quiet --requirement benchmarks/speed/requirements.txt --editable '.[local]'
	touch $@

# Its pins conflict with the other peers', so it has an environment of its own.
.venv-headroom/.installed:
	$(PYTHON) -m venv .venv-headroom
	.venv-headroom/bin/pip install --quiet 'headroom-ai[proxy]==0.42.0'
	touch $@

bench: .venv-bench/.installed $(if $(SECTIONS),$(if $(filter quality proxy%,$(SECTIONS)),.venv-headroom/.installed),.venv-headroom/.installed)
	$(BENCH_BIN)/python -m benchmarks.speed $(SECTIONS) $(if $(CORPUS),--corpus '$(CORPUS)') $(if $(QUICK),--quick)

bench-isolation: setup
	$(BIN)/python -m benchmarks.isolation

bench-chart: .venv-bench/.installed
	$(BENCH_BIN)/python -m benchmarks.speed.chart build/bench.json docs/images/performance.png

# The product's own pins, but for those that Quix Streams rules out.
bench-lock:
	grep -Ev '^(confluent-kafka|pydantic|pydantic-core|rich)==' constraints.txt | \
		uv pip compile pyproject.toml benchmarks/speed/requirements.in --extra local --constraint - --universal \
		--python-version 3.11 --no-header --no-annotate --quiet --output-file benchmarks/speed/requirements.txt
