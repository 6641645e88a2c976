# make run | test | lint | bench. Each installs what it lacks first (scripts/setup.sh).
BUILD ?= build
FUSEMM := $(BUILD)/fusemm
MAIN_JOB := examples/fp8_relu_amax.hlo --constant 1
configure = scripts/setup.sh $(1) && cmake -S . -B $(BUILD)$(2) -G Ninja --log-level=NOTICE $(CMAKE_ARGS)

.PHONY: cli configure run test stub lint lint-all bench blackwell clean

cli: configure
	cmake --build $(BUILD) --target fusemm_cli

configure:
	@$(call configure)

run: cli
	$(FUSEMM) explain $(MAIN_JOB)
	$(FUSEMM) run $(MAIN_JOB) --check

test:
	@$(call configure,test)
	cmake --build $(BUILD)
	@scripts/test.sh $(BUILD)

# The extension module's types, for mypy and editors.
stub:
	@$(call configure,lint)
	cmake --build $(BUILD) --target fusemm_stub
	cp $(BUILD)/python/fusemm/_core.pyi python/fusemm/

# `make lint` runs clang-tidy only on what has changed. `make lint FILES="src/a.cpp src/a.h"` checks only those.
lint-all: FILES = --all
lint lint-all: stub
	@$(call configure,lint,/lint) -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	@scripts/lint.sh $(BUILD)/lint $(FILES)

bench: cli
	$(FUSEMM) bench --suite bench/suite.csv --csv $(BUILD)/bench.csv
	python3 bench/score.py $(BUILD)/bench.csv --measured

blackwell: configure
	cmake --build $(BUILD) --target fusemm_cli tcgen05_test
	BUILD=$(BUILD) scripts/blackwell.sh

clean:
	rm -rf $(BUILD)
