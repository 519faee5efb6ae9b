.PHONY: soak soak-short soak-memory soak-timing

soak: setup
	$(BIN)/python -m soak

soak-short: setup
	$(BIN)/python -m soak --short

soak-memory: setup
	$(BIN)/python -m soak.memory

soak-timing: setup
	$(BIN)/python -m soak.timing
