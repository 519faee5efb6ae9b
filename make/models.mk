.PHONY: models

# Refreshes the table of models from LiteLLM's latest release, which is downloaded but not installed.
models: setup
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT \
		&& $(BIN)/pip download --quiet --no-deps --only-binary :all: --dest "$$folder" litellm \
		&& $(BIN)/python scripts/update_models.py "$$folder"/litellm-*.whl
