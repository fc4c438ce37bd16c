# `demo`, `test`, `test-gpu` and `bench` need Rust and a C compiler.
# The other targets also need Python 3.9 or later.

PYTHON ?= python3
VENV := target/venv
TOOLS := $(VENV)/installed

.PHONY: demo test test-gpu bench lint ptx check-ptx

# Simulate a short night, process it, and print the tracks beside the truth.
demo:
	cargo run --release --locked -- demo

# Tests that need a GPU or real frames are listed as ignored. The latter run afterwards when
# SKYSIFT_REAL_DATA names their folder.
test:
	cargo test --locked
ifneq ($(SKYSIFT_REAL_DATA),)
	cargo test --locked --tests -- --ignored real_data --skip cuda
endif

# The same accuracy and determinism tests on the first GPU. They fail if there is none.
test-gpu:
	cargo test --locked --tests -- --ignored cuda $(if $(SKYSIFT_REAL_DATA),,--skip real_data)

bench:
	cargo run --release --locked -- bench

lint: $(TOOLS)
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings -A rustdoc::private_intra_doc_links" \
		cargo doc --locked --no-deps --document-private-items
	$(VENV)/bin/ruff check --no-cache scripts
	$(VENV)/bin/ruff format --no-cache --check scripts
	$(VENV)/bin/mypy --strict --cache-dir target/mypy scripts

# Recompile kernels/ptx/ after a change to a kernel. Needs no GPU.
ptx: $(TOOLS)
	$(VENV)/bin/python scripts/ptx.py

check-ptx: $(TOOLS)
	$(VENV)/bin/python scripts/ptx.py --check

$(TOOLS): scripts/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@
