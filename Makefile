PYTHON ?= python3
BIN := .venv/bin
TEST_WORKERS ?= 2

.PHONY: demo quick test lint docs ohif benchmarks model

demo: .venv/installed
	$(BIN)/perinode demo

# glibc is told to reuse freed arrays, as the node tells it for its workers.
quick test: export GLIBC_TUNABLES = glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824
PYTEST = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -n $(TEST_WORKERS) --dist loadgroup --no-loadscope-reorder

quick: .venv/installed-test .venv/compiled
	$(PYTEST) tests/unit $(TEST_OPTIONS)

test: .venv/installed-test .venv/compiled
	$(PYTEST) $(TEST_OPTIONS)

# Fills numba's cache once, so that no test process compiles.
.venv/compiled: $(shell grep -rl --include='*.py' '^@jit_compile' cadcore) | .venv/installed-test
	$(BIN)/python -c 'from agent.pipeline.analysis.tasks import warm_up; warm_up(None)'
	touch $@

lint: .venv/installed-lint .venv/installed-dask .venv/installed-training
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m docs.generate

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# One stamp for each extra, as in `make .venv/installed-postgres`.
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ .venv/installed

# Needs Orthanc with its DICOMweb plugin, DCMTK, Chromium and npm.
ohif: .venv/installed-test .venv/installed-peers .venv/ohif/package
	OHIF_DIST="$(CURDIR)/.venv/ohif/package/dist" $(BIN)/pytest --no-skips tests/e2e/ohif_round_trip.py

.venv/ohif/package:
	mkdir -p .venv/ohif
	cd .venv/ohif && npm pack --silent @ohif/app@3.13.2 | xargs tar xzf

benchmarks: .venv/installed-test .venv/installed-training
	$(BIN)/python -m benchmarks

# Rebuilds the shipped malignancy model and its card. NODULES holds train.csv and outcome.csv,
# NLST is the table of reported nodules, and LUNA25 is a table with volumes, for evaluation only.
# The card's sections on the networks are carried over, since this target does not retrain them.
CREDIT := LIDC-IDRI (Armato et al., Medical Physics 38, 2011), through The Cancer Imaging Archive, \
	CC BY 3.0. Masks and ratings are its radiologists'.
NLST_CREDIT := The data are the National Lung Screening Trial's (New England Journal of Medicine 365, \
	2011), through The Cancer Imaging Archive, CC BY 4.0, for three quarters of its people.
LUNA25 ?= $(dir $(NLST))luna25.csv
LUNA25_CREDIT := The data are LUNA25, Radboud University Medical Center's annotations of NLST, under \
	the non-commercial licence CC BY-NC-SA. Volumes and lobes are from the automatic masks of \
	github.com/fitushar/HAID, and the network's cross-validated predictions on the pixels are from \
	github.com/Hassan9001/LUNA25. Cancers are over-represented, so the table cannot test calibration. \
	Many of its people are also in the NLST table that the base was fitted to, so it is not an \
	independent test.
OUTCOMES = $(BIN)/perinode train-outcomes $(NLST) --out cadcore/models --share 0.75
EVALUATE := $(BIN)/perinode evaluate --card cadcore/models/card.md
model: .venv/installed
	sed -n '/^## The networks/,$$p' cadcore/models/card.md > .venv/network-sections.md
	$(OUTCOMES)
	$(BIN)/perinode train $(NODULES)/train.csv --out cadcore/models --credit "$(CREDIT)"
	$(OUTCOMES) --card cadcore/models/card.md --credit "$(NLST_CREDIT)"
	$(BIN)/perinode evaluate-risk $(LUNA25) --card cadcore/models/card.md --credit "$(LUNA25_CREDIT)"
	$(EVALUATE) $(NODULES)/outcome.csv --out .venv/evaluation/outcome --no-finder
	$(EVALUATE) $(NODULES)/train.csv --out .venv/evaluation/train --all-recipes
	{ echo; cat .venv/network-sections.md; } >> cadcore/models/card.md
