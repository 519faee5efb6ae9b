.PHONY: bench-files

bench-files: setup
	$(BIN)/python -m benchmarks.large_files
