.PHONY: soak soak-short soak-brokers soak-poison soak-memory soak-timing

soak: setup
	$(BIN)/python -m soak

soak-short: setup
	$(BIN)/python -m soak --short

soak-brokers: setup
	$(BIN)/python -m soak --brokers

soak-poison: setup
	$(BIN)/python -m soak.poison

soak-memory: setup
	$(BIN)/python -m soak.memory

soak-timing: setup
	$(BIN)/python -m soak.timing
