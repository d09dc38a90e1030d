TARGET := $(or $(CARGO_TARGET_DIR),target)
# `make PROFILE=dev` builds and installs without optimising.
PROFILE ?= release
RELEASE := $(TARGET)/$(PROFILE:dev=debug)
QUICK := $(TARGET)/quick
SONAME := libxceclient.so.0
LINTERS := target/linters
CLIENTS := target/slurm-clients
CHECKERS := target/api-checkers
PYTHON := target/python
BENCHES := target/python-peers
NODE_MODULES := tests/web/node_modules

.PHONY: build wheel demo test test-hosts next-level lint bench bench-python bench-wide bench-wheel fixtures fuzz \
	prerequisites test-prerequisites

# The programs, both C libraries, the man pages and the completions.
build: prerequisites
	cargo build --locked --profile $(PROFILE) --workspace --exclude xce-python --lib --bins --examples
	ln -sf libxceclient.so $(RELEASE)/$(SONAME)
	rm -rf $(MANUALS)
	$(RELEASE)/examples/manuals $(MANUALS)
	touch $(MANUALS)/made

include packaging/install.mk

# Only the programs and the C library, unoptimised, so that a first run comes soon.
demo: prerequisites
	cargo build --locked --profile quick --package xce --package xce-client
	ln -sf libxceclient.so $(QUICK)/$(SONAME)
	$(QUICK)/xced -- sh examples/demo.sh
	$(QUICK)/xced -- sh examples/demo-flow.sh target/demo-report.html

test: test-prerequisites next-level $(CLIENTS)/installed $(CHECKERS)/installed $(NODE_MODULES)/installed \
		$(PYTHON)/installed
	cargo test --locked --workspace --no-fail-fast

# The package on real hosts, which are QEMU guests. It needs root. `ONLY=nfs` runs one section.
test-hosts: deb test-prerequisites
	@.ci/need debootstrap mke2fs python3 qemu-system-x86_64 ssh
	python3 -B tests/hosts/run.py $(ONLY)

# The programs that the upgrade test upgrades a cluster to.
next-level: prerequisites
	@.ci/need python3
	python3 tests/next_level.py target/next-level

# Adds what is new to the schemas, the C header, the list of C symbols and Python's declarations.
fixtures:
	XCE_BLESS=1 cargo test --locked --workspace --tests -- schema_only_grows the_reference_is committed_header exports_its_symbols the_declarations

FUZZ_SECONDS ?= 60
fuzz:
	@command -v cargo-fuzz > /dev/null || cargo install --locked cargo-fuzz
	.fuzz/run $(FUZZ_SECONDS)

lint: $(LINTERS)/bin/mypy $(PYTHON)/installed $(NODE_MODULES)/installed
	cargo fmt --all --check
	rustfmt --check --edition 2024 .fuzz/parser.rs
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(NODE_MODULES)/.bin/eslint --config tests/web/eslint.config.js --max-warnings 0 apiserver/page tests/web \
		benches/wide
	$(LINTERS)/bin/ruff check --no-cache --line-length 100 --extend-select B,E,I,UP benches examples tests
	$(LINTERS)/bin/ruff format --no-cache --line-length 100 --check benches examples tests
	$(LINTERS)/bin/mypy --strict --ignore-missing-imports --cache-dir $(LINTERS)/cache benches examples/pytorch
	cd python && ../$(LINTERS)/bin/ruff check --no-cache && ../$(LINTERS)/bin/ruff format --no-cache --check
	$(LINTERS)/bin/mypy --python-executable $(PYTHON)/bin/python --config-file python/pyproject.toml \
		--cache-dir $(LINTERS)/cache python/xce python/build_backend.py

$(LINTERS)/bin/mypy:
	@.ci/need python3
	python3 -m venv $(LINTERS)
	$(LINTERS)/bin/pip install --quiet mypy==2.5.0 ruff==0.17.8

bench: test-prerequisites $(CLIENTS)/installed
	@command -v nomad > /dev/null || .ci/need-conda nomad nomad
	PATH="$$PATH:$(CURDIR)/target/nomad/bin" cargo bench --locked --bench '*'
	$(MAKE) bench-python
	$(MAKE) bench-wide

bench-python: bench-wheel
	$(BENCHES)/bin/pip install --quiet --requirement benches/python/requirements.txt
	$(BENCHES)/bin/python -B benches/python/run.py

# Every feature through every interface.
bench-wide: build bench-wheel $(NODE_MODULES)/installed
	@.ci/need chromium
	$(BENCHES)/bin/python -B benches/wide/wide.py --programs $(RELEASE)

# The wheel keeps its version when it is built again, so pip has to be forced to replace it.
bench-wheel: wheel
	python3 -m venv $(BENCHES)
	$(BENCHES)/bin/pip install --quiet $(TARGET)/wheels/xce-*.whl
	$(BENCHES)/bin/pip install --quiet --force-reinstall --no-deps $(TARGET)/wheels/xce-*.whl

# Programs that drive Slurm. The workflow benchmarks compare with Snakemake too.
$(CLIENTS)/installed: tests/slurm/clients/requirements.txt
	@.ci/need python3
	python3 -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --requirement $<
	touch $@

# What the Python package and its tests need.
$(PYTHON)/installed: python/tests/requirements.txt
	@.ci/need python3
	python3 -m venv $(PYTHON)
	$(PYTHON)/bin/pip install --quiet --requirement $<
	touch $@

wheel: prerequisites $(PYTHON)/installed
	XCE_PROFILE=$(PROFILE) $(PYTHON)/bin/pip wheel --no-deps --wheel-dir $(TARGET)/wheels ./python

# What judges the API server from outside.
$(CHECKERS)/installed: tests/web/requirements.txt
	@.ci/need python3 chromium curl openssl
	python3 -m venv $(CHECKERS)
	$(CHECKERS)/bin/pip install --quiet --requirement $<
	.ci/need-promtool $(CHECKERS)/bin
	touch $@

$(NODE_MODULES)/installed: tests/web/package-lock.json
	@.ci/need npm
	npm ci --silent --prefix tests/web
	touch $@

prerequisites:
	@.ci/need cargo cc

test-prerequisites:
	@command -v mpicc.mpich > /dev/null || .ci/need mpich libmpich-dev
	@command -v mpicc.openmpi > /dev/null || .ci/need openmpi-bin libopenmpi-dev
	@command -v apptainer > /dev/null || .ci/need-conda apptainer apptainer
	@command -v podman > /dev/null || .ci/need-conda podman podman
	@.ci/need-conda openmpi5 openmpi=5
	@.ci/need-conda pmix6 libpmix=6
	@[ "$$(uname -m)" != x86_64 ] || .ci/need-conda intel-mpi impi_rt
	@.ci/need bindfs busybox cargo cc c++ ip munged newuidmap nft nsenter perl readelf sbatch script \
		slurmctld slurmd taskset valgrind rsync ssh sshd
