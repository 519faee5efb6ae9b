LLAMA_SERVER ?= llama-server
LLAMA_THREADS ?= 2
GGUF ?=
TOKENIZER ?=

.PHONY: check-llm check-counting bench-llm-outage

check-llm: setup
	$(BIN)/python -m benchmarks.llama_server '$(LLAMA_SERVER)' '$(GGUF)' --threads $(LLAMA_THREADS)

check-counting: setup
	$(BIN)/python -m benchmarks.llama_counting '$(LLAMA_SERVER)' '$(GGUF)' '$(TOKENIZER)' --threads $(LLAMA_THREADS)

bench-llm-outage: setup
	$(BIN)/python -m benchmarks.llm_outage
